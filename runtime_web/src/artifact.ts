/** An artifact's `kilnlm.json`. docs/artifact.md describes each field. */
export interface Manifest {
  format: number;
  name: string;
  spec: { vocab_size: number };
  quant: string;
  context_length: number;
  stop_token_ids: number[];
  special_tokens: Record<string, string>;
  sampling: { temperature: number; top_k: number; top_p: number };
  targets: string[];
  files: Record<string, { bytes: number; sha256: string }>;
  tensors: Record<string, { file: string; offset: number; bytes: number }>;
}
