"""PyTorch's `.bin` files give what `torch.load` gives, and nothing in them runs."""

import json
import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from exports import assert_same_model, compiled
from kilnlm import KilnError
from kilnlm_compile.readers.torch_file import read_torch

both_formats = pytest.mark.parametrize("zipped", [True, False])


def save(state, path, zipped=True):
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    return path


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_views_of_shared_storage(tmp_path, zipped, dtype):
    base = torch.randn(12, 10).to(dtype)
    state = torch.nn.Linear(3, 5).state_dict()
    state |= {"whole": base, "turned": base.T, "window": base[3:11:2, 1:], "row": torch.nn.Parameter(base[7])}
    tensors = read_torch(save(state, tmp_path / "a.bin", zipped))
    assert [tensor.name for tensor in tensors] == list(state)
    for tensor in tensors:
        np.testing.assert_array_equal(tensor.read(1, 3), state[tensor.name][1:3].detach().float())


@pytest.mark.parametrize("sharded", [False, True])
def test_same_artifact_as_from_safetensors(tiny_checkpoint, checkpoint_copy, tmp_path, sharded):
    state = load_file(tiny_checkpoint / "model.safetensors")
    (checkpoint_copy / "model.safetensors").unlink()
    files = {name: f"pytorch_model-{i % 2}.bin" if sharded else "pytorch_model.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, checkpoint_copy / file)
    if sharded:
        (checkpoint_copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_model(compiled(checkpoint_copy, tmp_path / "a"), compiled(tiny_checkpoint, tmp_path / "b"))


@both_formats
def test_code_in_the_file_is_refused_by_name(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(KilnError, match=r"a.bin asks for \w+.mkdir"):
        read_torch(save({"weight": MakesFolder()}, tmp_path / "a.bin", zipped))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"model": {"weight": torch.ones(2)}, "step": 3}, "something other than tensors"),
        (torch.nn.Linear(2, 2), "asks for torch.nn.modules.linear.Linear"),
        ({"weight": torch.ones(2)._neg_view()}, "marks a tensor with .*neg"),
    ],
)
def test_other_content(tmp_path, state, message):
    with pytest.raises(KilnError, match=message):
        read_torch(save(state, tmp_path / "a.bin"))


@both_formats
def test_cut_file(tmp_path, zipped):
    path = save({"weight": torch.ones(40, 40)}, tmp_path / "a.bin", zipped)
    data = path.read_bytes()
    for size in 0, 3, 20, 200, len(data) // 2, len(data) - 1:
        path.write_bytes(data[:size])
        with pytest.raises(KilnError, match=r"a\.bin is cut off"):
            read_torch(path)


@pytest.mark.parametrize(
    ("compression", "kept", "message"),
    [(zipfile.ZIP_DEFLATED, None, "was compressed"), (zipfile.ZIP_STORED, 6000, "weight lies outside its storage")],
)
def test_rewritten_archive(tmp_path, compression, kept, message):
    original = zipfile.ZipFile(save({"weight": torch.ones(40, 40)}, tmp_path / "a.bin"))
    with original, zipfile.ZipFile(tmp_path / "b.bin", "w", compression) as copy:
        for name in original.namelist():
            copy.writestr(name, original.read(name)[:kept])
    with pytest.raises(KilnError, match=message):
        read_torch(tmp_path / "b.bin")


@pytest.mark.parametrize("body", [b"})" + b"\x85" * 10**6 + b"Ns", b"}r\x00\x00\x00\x02"], ids=["nested", "vast table"])
def test_a_small_pickle_that_would_exhaust_python_is_refused(tmp_path, body):
    with zipfile.ZipFile(path := tmp_path / "a.bin", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
    with pytest.raises(KilnError, match="more deeply nested than a model's 2,500 tensors"):
        read_torch(path)
