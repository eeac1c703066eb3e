/** Puts variants in the place of the portable launches that a plan's programs hold. */

import type { Choice, Launch, Plan, Variant } from "../plan.ts";

/** The buffer that plays each role in one use of an operator. */
export type Roles = Map<string, string>;

export function allLaunches(plan: Plan): Launch[] {
  return Object.values(plan.stages).flatMap((programs) => programs.flatMap((program) => program.launches));
}

export function usesOf(plan: Plan, name: string, choice: Choice): Roles[] {
  return allLaunches(plan).flatMap((launch, at, all) => (launch.choice === name ? [rolesAt(choice, all, at)] : []));
}

export function launchesOf(variant: Variant, roles: Roles): Launch[] {
  return variant.launches.map((each) => ({ ...each, buffers: each.buffers.map((role) => roles.get(role) ?? role) }));
}

/** A choice with no pick stays portable. */
export function withVariants(plan: Plan, picks: Record<string, string>): Plan {
  const result = structuredClone(plan);
  for (const { launches } of Object.values(result.stages).flat()) {
    // Backwards, so that a replacement of another length moves only what is done.
    for (let at = launches.length - 1; at >= 0; at--) {
      const name = launches[at]?.choice ?? "";
      const choice = plan.choices?.[name];
      const variant = choice?.variants.find((each) => each.name === picks[name]);
      if (!choice || !variant) continue;
      const fresh = launchesOf(variant, rolesAt(choice, launches, at));
      const replaced = launches.splice(at, choice.variants[0].launches.length, ...fresh);
      const last = fresh.at(-1);
      if (last && replaced.some((launch) => launch.ends_submit)) last.ends_submit = true;
    }
  }
  return result;
}

/** A use of the portable variant starts at `at`, and its buffers line up with that variant's roles. */
function rolesAt(choice: Choice, launches: Launch[], at: number): Roles {
  const pairs = choice.variants[0].launches.flatMap(({ buffers }, step) =>
    buffers.map((role, binding) => [role, launches[at + step]?.buffers[binding] ?? role] as const),
  );
  return new Map(pairs);
}
