"""Small versions to store, and ways to look behind a store's back."""

import uuid

from narrowcast.precision.recipe import Recipe
from narrowcast.registry.records import Manifest
from narrowcast.tensors import Signature


def put(workspace, files):
    if isinstance(files, bytes):
        files = {"model.onnx": files}
    folder = workspace.path / uuid.uuid4().hex
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return workspace.put(folder)


def manifest_of(model, samples=None):
    signature = Signature(inputs=(), outputs=())
    return Manifest(model=model, samples=samples, recipe=Recipe(), signature=signature, created=0)


def upload(store, name, model, samples=None, **options):
    with store.workspace() as workspace:
        samples = samples and put(workspace, {"samples.npz": samples})
        return store.add_version(name, manifest_of(put(workspace, model), samples), **options)


def read(store, bundle):
    folder = store.fetch(bundle)
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def model_bytes(store, name, version):
    return read(store, store.manifest(name, version).model)["model.onnx"]


def keys(store, folder=""):
    return {entry.key for entry in store._backend.list(folder)} - {"clock"}


def digests(store):
    return {key.split("/")[1] for key in keys(store, "blobs")}


def flip_a_bit(store, key):
    data = bytearray(store._backend.get(key).data)
    data[-2] ^= 1
    store._backend.put(key, bytes(data))
