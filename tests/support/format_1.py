"""The commands that wrote `fixtures/format_1`, and functions that extract, relocate and compare those fixtures.

`fixtures/generate_format_1.py` runs the same commands with the released code. This module therefore uses only the
documented API, the extension API and the files themselves.
"""

import csv
import hashlib
import json
import re
import tarfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import raypipe
from raypipe.models import build_network
from raypipe.models.spec import NetworkSpec

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures/format_1"
ORIGINAL_ROOT = "/tmp/raypipe-format-1"  # the prefix of every absolute path in the fixtures

SETTINGS = {
    "data.label_kind": "objects",
    "model.pretrained": False,
    "model.encoder": "test_efficientnet",
    "train.crop": 64,
    "train.precision": "float32",
}
TRAINING_STEPS = 20  # 13 teacher steps, 5 student steps and 2 refit steps
INTERRUPTION_STEP = 15
# At the default learning rate, training amplifies the rounding differences between instruction sets to 8% of the loss
# within 20 steps. At this one they stay near 1e-5.
STABLE_SETTINGS = {"train.learning_rate": 1e-5, "train.precision": "float32"}
LOSS_CURVE_OPTIONS = {
    "auto": {"steps": TRAINING_STEPS, "set": SETTINGS | STABLE_SETTINGS},
    "rucs": {"steps": 6, "set": {"train.crop": 32} | STABLE_SETTINGS},
    "unimatch": {"steps": 10, "set": SETTINGS | STABLE_SETTINGS},
}
LOSS_TOLERANCE = 5e-4  # relative

# Keys that were added after format 1 was released, as `describe_files` lists them. Each needs a default value, because
# the stored files lack it.
ADDED_KEYS: frozenset[str] = frozenset()


def run_train(root, output_name, **options):
    defaults = {"data": root / "data", "steps": TRAINING_STEPS, "seed": 0, "set": SETTINGS}
    return raypipe.train(out=root / output_name, local=True, **defaults | options)


def run_interrupted_train(root, output_name, step_count=INTERRUPTION_STEP):
    """Leave a run that was interrupted after `step_count` steps, by default in the middle of the student stage."""
    try:
        with record_steps(max_step_count=step_count):
            run_train(root, output_name)
    except StepLimitInterrupt:
        return
    raise AssertionError(f"Training finished within step_count={step_count} steps.")


def run_predict(root, output_name, pixel_size="0.5um"):
    return raypipe.predict(root / "model", root / "frames", root / output_name, pixel_size=pixel_size, local=True)


def run_weak_label(root, output_name, **settings):
    settings = {"weak.sam": "none"} | settings
    return raypipe.weak_label(root / "frames", root / output_name, pixel_size="0.5um", local=True, set=settings)


def run_weak_label_with_detector(root, output_name):
    """Label one frame from its boxes, and the others with an FCOS detector that is trained on those boxes."""
    settings = {"weak.sam": "sam", "weak.small_objects": False, "weak.detector_steps": 1, "model.pretrained": False}
    with chdir(root):  # the value of weak.sam is part of a stored digest, so it must be a relative path
        return raypipe.weak_label("frames", output_name, boxes="boxes/boxes.json", local=True, set=settings)


def run_retrain(root, output_name):
    return raypipe.retrain(root / "data", root / output_name, steps=6, local=True, set=SETTINGS)


def run_tune(root, output_name, trials=3):
    space_path = root / "space/space.yaml"
    return raypipe.tune(
        root / "data", root / output_name, space=space_path, trials=trials, steps=10, parallel=1, set=SETTINGS
    )


@contextmanager
def force_cpu_float32():
    """Hide accelerators and native bf16. Prediction and weak labelling have no option for either."""
    with (
        patch("torch.cuda.is_available", return_value=False),
        patch("torch.cuda.device_count", return_value=0),
        # torch._dynamo reads `__wrapped__` of this function when it is first imported.
        patch("torch.backends.mps.is_available", cache(lambda: False)),
        patch("torch.cpu._is_avx512_bf16_supported", return_value=False),
    ):
        yield


class StepLimitInterrupt(KeyboardInterrupt):
    """Simulates Ctrl-C, and can be caught without catching a real one."""


@dataclass
class StepHistory:
    losses: list[float] = field(default_factory=list)
    learning_rates: list[list[float]] = field(default_factory=list)  # of each parameter group


@contextmanager
def record_steps(max_step_count=None):
    """Yield a `StepHistory` of the training steps in this process, and interrupt training after `max_step_count`.

    The values come from PyTorch, because the curves in `metrics.json` are averaged over wall-clock intervals.
    """
    history = StepHistory()
    original_backward = torch.Tensor.backward

    def record_loss(loss, *args, **kwargs):
        if len(history.losses) == max_step_count:
            raise StepLimitInterrupt
        history.losses.append(loss.item())
        return original_backward(loss, *args, **kwargs)

    def record_learning_rates(optimizer, args, kwargs):
        history.learning_rates.append([float(group["lr"]) for group in optimizer.param_groups])

    with patch.object(torch.Tensor, "backward", record_loss), register_optimizer_step_pre_hook(record_learning_rates):
        yield history


def list_state_dict_shapes(spec_fields):
    # The meta device skips weight initialisation, but MONAI and transformers read tensor values in their constructors.
    with torch.device("cpu" if spec_fields.get("encoder") in (None, "mit-b0") else "meta"):
        network = build_network(NetworkSpec(channels=3, classes=2, cues=2, **spec_fields))
    return {key: list(tensor.shape) for key, tensor in network.state_dict().items()}


def read_json(path):
    return json.loads(path.read_text())


def read_checkpoint_state(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.get_tensor("state").tobytes())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def extract_fixtures(root, *names):
    """Extract each archive in `names` to `root / name`, as if the released code had written it there.

    A registry needs `data` before it in `names`, and predictions need `frames`.
    """
    for name in names:
        with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
            archive.extractall(root, filter="data")  # restores modification times, which are local files' ETags
        for path in (root / name).rglob("*"):
            if path.name == "registry.json":
                _relocate_registry_index(path, root)
            elif path.name == "checkpoint.safetensors":
                _relocate_checkpoint(path, root)
            elif path.suffix == ".parquet":
                _relocate_table(path, root)
            elif path.suffix in (".json", ".csv"):
                path.write_bytes(_relocate_bytes(path.read_bytes(), root))


def _relocate_bytes(content, root):
    return content.replace(ORIGINAL_ROOT.encode(), root.as_posix().encode())


def _relocate_checkpoint(path, root):
    tensors = load_file(path)
    tensors["state"] = np.frombuffer(_relocate_bytes(tensors["state"].tobytes(), root), np.uint8)
    save_file(tensors, path)


def _relocate_table(path, root):
    table = pq.ParquetFile(path).read()
    rows = table.to_pylist()
    is_prediction_record = "stamp" in table.column_names and (path.parent.parent / "predictions.json").exists()
    for row in rows:
        if is_prediction_record:
            assert row["stamp"] == _compute_cache_key(row, root, ORIGINAL_ROOT)
            row["stamp"] = _compute_cache_key(row, root, root)
        row |= {key: value.replace(ORIGINAL_ROOT, str(root)) for key, value in row.items() if isinstance(value, str)}
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)


def _relocate_registry_index(path, root):
    stored_digest = _compute_listing_digest(root, ORIGINAL_ROOT)
    assert stored_digest in path.read_text()
    path.write_text(path.read_text().replace(stored_digest, _compute_listing_digest(root, root)))


# Two stored digests include absolute paths, so relocation must recompute them. These functions define both digests for
# format 1 without calling raypipe, and their callers first check that they reproduce the stored values.


def _compute_cache_key(record, root, uri_prefix):
    settings = f"('{record['model']}', PixelSize(micrometres={record['pixel_size']}, source='given'), False)"
    uri, size, etag = _get_file_info(root / Path(record["source"]).relative_to(ORIGINAL_ROOT), root, uri_prefix)
    return _compute_digest(f"({settings}, {uri!r}, {size}, {etag!r})")


def _compute_listing_digest(root, uri_prefix):
    lines = [ascii(_get_file_info(path, root, uri_prefix)) for path in (root / "data").rglob("*.png")]
    return _compute_digest("\n".join(sorted(lines)))


def _get_file_info(path, root, uri_prefix):
    status = path.stat()
    return f"{uri_prefix}/{path.relative_to(root)}", status.st_size, str(status.st_mtime_ns)


def _compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def describe_files(directory):
    """Map each file name in `directory` to the file's keys, columns or tensor shapes. Generated names become `*`."""
    descriptions = {}
    for path in directory.rglob("*"):
        if path.is_file():
            name = path.relative_to(directory).as_posix()
            name = re.sub(r"\d{8}-\d{6}-[0-9a-f]{8}|[0-9a-f]{32}(?=\.png|\.parquet)|(?<=tfevents\.).*", "*", name)
            descriptions.setdefault(name, set()).update(set(_list_file_keys(path)) - ADDED_KEYS)
    return descriptions


def _list_file_keys(path):
    match path.suffix:
        case ".json":
            yield from _list_nested_keys(read_json(path))
        case ".yaml":
            yield from _list_nested_keys(yaml.safe_load(path.read_text()))
        case ".csv":
            yield from next(csv.reader(path.read_text().splitlines()))
        case ".npz":
            with np.load(path) as arrays:
                yield from (f"{key}: {array.dtype}" for key, array in arrays.items())
        case ".parquet":
            schema = pq.read_schema(path)
            yield from (f"{column.name}: {column.type}" for column in schema)
            for key, value in (schema.metadata or {}).items():
                yield f"metadata.{key.decode()}"
                if key == b"scheme":
                    yield from _list_nested_keys(json.loads(value), "metadata.scheme.")
        case ".safetensors":
            with safe_open(path, "numpy") as file:
                tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
                if tensors.pop("state", None) is not None:
                    state_keys = _list_nested_keys(read_checkpoint_state(path), "state.")
                    # Whether a stage is scored before it ends depends on timing. `state.finished` has the same keys.
                    yield from (key for key in state_keys if not re.match(r"state\.current\.(scores|images)\.", key))
                yield from (f"{key}: {tensor.get_dtype()} {tensor.get_shape()}" for key, tensor in tensors.items())


def _list_nested_keys(value, prefix=""):
    """Yield dotted key paths. The items of a list share one path, and a key that is a file path becomes `*`."""
    if isinstance(value, list):
        for item in value:
            yield from _list_nested_keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            key_path = prefix + ("*" if key.startswith("/") else key)
            yield key_path
            yield from _list_nested_keys(item, f"{key_path}.")
