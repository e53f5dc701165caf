"""S3 behaviour on SeaweedFS, behind a proxy that records requests and applies the restrictions of other stores."""

import base64
import hashlib
import json
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import numpy as np
import pytest
import tifffile
from botocore.exceptions import ClientError
from PIL import Image
from support import TINY_SETTINGS, make_texture, run_command, write_video

import raypipe
from raypipe.data.images import multiframe
from raypipe.data.images.io import decode_image
from raypipe.errors import StorageError
from raypipe.model_store.registry import Registry
from raypipe.storage import filesystem, s3_reader

PAGE_COUNT = 200


class ProxyHandler(BaseHTTPRequestHandler):
    """Forwards a request unchanged, unless `server.rule` returns a status and an S3 error code for it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_batch_delete = self.command == "POST" and self.path.endswith("?delete")
        self.has_checksum = any(name.lower().startswith(("x-amz-checksum", "x-amz-sdk-check")) for name in self.headers)
        if rejection := self.server.rule(self):
            status, code = rejection
            content = f"<Error><Code>{code}</Code><Message>Rejected by the proxy</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            with closing(HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, self.body, dict(self.headers))
                response = connection.getresponse()
                status = response.status
                content = response.read()
                headers = [header for header in response.getheaders() if header[0] != "Transfer-Encoding"]
                if response.getheader("Content-Length") is None:
                    headers.append(("Content-Length", len(content)))
        self.server.response_sizes.append(len(content))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward_request


@pytest.fixture
def proxy(s3_server, monkeypatch, tmp_path):
    """`response_sizes` has an entry for each request. Each test starts with an empty page index cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.upstream = urlsplit(s3_server.env_vars["AWS_ENDPOINT_URL"]).netloc
        server.rule = lambda request: None
        server.response_sizes = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        monkeypatch.setattr(tempfile, "tempdir", None)
        yield server
        server.shutdown()


def apply_gcs_rules(request):
    if request.has_checksum:
        return 400, "InvalidArgument"
    return (400, "NotImplemented") if request.is_batch_delete else None


def apply_old_minio_rules(request):
    expected = base64.b64encode(hashlib.md5(request.body).digest()).decode()
    return (
        (400, "MissingContentMD5") if request.is_batch_delete and request.headers["Content-MD5"] != expected else None
    )


def reject_deletes(request):
    return (400, "InvalidRequest") if request.is_batch_delete or request.command == "DELETE" else None


@pytest.mark.parametrize("rule", [apply_gcs_rules, apply_old_minio_rules])
def test_objects_are_written_read_and_deleted_where_the_defaults_of_boto3_fail(proxy, rule):
    proxy.rule = rule
    with pytest.raises(ClientError, match="Rejected by the proxy"):
        boto3.Session().client("s3").delete_objects(Bucket="lab", Delete={"Objects": [{"Key": "missing"}]})
    directory = f"s3://lab/{rule.__name__}"
    multipart_content = np.random.default_rng(0).bytes(9 * 2**20)
    filesystem.write_bytes(f"{directory}/small ü", b"content")
    filesystem.write_bytes(f"{directory}/multipart", multipart_content)
    assert filesystem.compare_and_swap(f"{directory}/conditional", None, b"1")
    assert filesystem.read_bytes(f"{directory}/small ü") == b"content"
    assert filesystem.read_bytes(f"{directory}/multipart") == multipart_content
    filesystem.remove_files([f"{directory}/small ü", f"{directory}/missing"])
    assert [file.path for file in filesystem.list_files(directory)] == ["conditional", "multipart"]
    filesystem.remove_directory(directory)
    assert filesystem.list_files(directory) == []


def test_the_aws_variable_enables_upload_checksums(proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    proxy.rule = lambda request: None if request.has_checksum or request.command == "GET" else (400, "InvalidRequest")
    filesystem.write_bytes("s3://lab/with-checksum", b"content")
    assert filesystem.read_bytes("s3://lab/with-checksum") == b"content"


@pytest.mark.parametrize("rejection", [(400, "InvalidRequest"), (403, "AccessDenied"), (400, "ExpiredToken")])
def test_a_failed_cleanup_logs_a_warning(proxy, caplog, rejection):
    filesystem.write_bytes("s3://lab/scratch/file", b"content")
    proxy.rule = lambda request: rejection
    filesystem.remove_directory("s3://lab/scratch")
    filesystem.remove_obsolete_files(["s3://lab/scratch/file"])
    assert [message.partition(";")[0] for message in caplog.messages] == [
        "Could not delete s3://lab/scratch",
        "Could not delete s3://lab/scratch/file",
    ]


def test_a_required_deletion_still_raises(proxy):
    proxy.rule = reject_deletes
    with pytest.raises(StorageError, match="InvalidRequest"):
        filesystem.remove_files(["s3://lab/ready"])


def test_training_finishes_when_the_store_rejects_deletes(proxy, grain_dataset, caplog):
    proxy.rule = reject_deletes
    options = {"steps": 4, "local": True, "recipe": "supervised", "set": TINY_SETTINGS}
    metrics = raypipe.train(grain_dataset, "s3://lab/undeletable", **options)
    assert metrics == json.loads(filesystem.read_bytes("s3://lab/undeletable/metrics.json"))
    assert raypipe.train(grain_dataset, "s3://lab/undeletable", **options) == metrics
    assert caplog.text.count("Could not delete s3://lab/undeletable/") == 2


def test_a_registry_is_created_when_the_store_rejects_deletes(proxy):
    proxy.rule = reject_deletes
    registry = Registry("s3://lab/registry")
    registry.create()
    assert registry.exists()


def create_pages(page_count=PAGE_COUNT, page_size=320, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (page_count, page_size, page_size), np.uint8)


def upload_stack(uri, pages, layout="zlib"):
    """`imagej` stores the page headers after all pixels. The other layouts store each header beside its pixels."""
    encoded = BytesIO()
    if layout == "pillow":
        first, *others = map(Image.fromarray, pages)
        first.save(encoded, "TIFF", save_all=True, append_images=others)
    else:
        options = {
            "imagej": {"imagej": True},
            "zlib": {"compression": "zlib", "photometric": "minisblack"},
            "bigtiff": {"compression": "zlib", "photometric": "minisblack", "bigtiff": True, "tile": (64, 64)},
            "palette": {"compression": "zlib", "colormap": np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))},
        }
        tifffile.imwrite(encoded, pages, **options[layout])
    filesystem.write_bytes(uri, encoded.getvalue())


@pytest.mark.parametrize("layout", ["imagej", "pillow", "zlib", "bigtiff", "palette"])
def test_the_request_count_for_a_page_does_not_depend_on_its_index(proxy, layout):
    uri = f"s3://lab/{layout}.tif"
    pages = create_pages()
    upload_stack(uri, pages, layout)
    proxy.response_sizes.clear()
    assert np.array_equal(decode_image(f"{uri}::199").pixels[..., 0], pages[199])
    assert len(proxy.response_sizes) <= 14  # block sizes double from 64 KiB, so 9 blocks cover the 20 MB
    for index in np.random.default_rng(0).permutation(PAGE_COUNT)[:20]:
        proxy.response_sizes.clear()
        assert np.array_equal(decode_image(f"{uri}::{index}").pixels[..., 0], pages[index])
        assert len(proxy.response_sizes) <= 5
        assert sum(proxy.response_sizes) < 500_000  # a page has 102,400 bytes
    proxy.response_sizes.clear()
    assert multiframe.list_frames(uri) == [f"{uri}::{index}" for index in range(PAGE_COUNT)]
    assert len(proxy.response_sizes) <= 3


def test_threads_and_processes_share_one_page_index(proxy):
    uri = "s3://lab/large-pages.tif"
    pages = create_pages(page_count=40, page_size=1200)
    upload_stack(uri, pages, "pillow")
    proxy.response_sizes.clear()
    with ThreadPoolExecutor(4) as executor:
        assert list(map(len, executor.map(multiframe.list_frames, [uri] * 4))) == [40] * 4
    assert len(proxy.response_sizes) <= 40 + 4 * 3  # each header once, and three requests for each thread
    assert sum(proxy.response_sizes) < pages.nbytes / 10
    proxy.response_sizes.clear()
    result = run_command(
        sys.executable,
        "-c",
        f"from raypipe.data.images.io import decode_image; print(decode_image('{uri}::39').pixels.sum())",
    )
    assert int(result.stdout) == pages[39].sum()
    assert len(proxy.response_sizes) <= 4


def test_memory_for_listing_pages_does_not_grow_with_the_file(proxy, monkeypatch):
    monkeypatch.setattr(s3_reader, "MAX_BLOCK_BYTES", 2**19)
    upload_stack("s3://lab/memory.tif", create_pages())
    tracemalloc.start()
    try:
        assert len(multiframe.list_frames("s3://lab/memory.tif")) == PAGE_COUNT
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 6 * 2**20  # the file has 20 MB


def test_a_replaced_stack_is_indexed_again(proxy):
    uri = "s3://lab/replaced.tif"
    for page_count, page_size in ((6, 64), (9, 48)):
        pages = create_pages(page_count, page_size)
        upload_stack(uri, pages)
        assert np.array_equal(decode_image(f"{uri}::5").pixels[..., 0], pages[5])
        assert len(multiframe.list_frames(uri)) == page_count


def test_a_replaced_video_is_opened_again(proxy, tmp_path):
    for frame_count in (3, 5):
        path = write_video(tmp_path / "video.avi", [make_texture(seed) for seed in range(frame_count)])
        filesystem.write_bytes("s3://lab/video.avi", Path(path).read_bytes())
        time.sleep(1)  # the ETag of an open video is checked once a second
        assert len(multiframe.list_frames("s3://lab/video.avi")) == frame_count
        assert np.array_equal(decode_image("s3://lab/video.avi::2").pixels, decode_image(f"{path}::2").pixels)


def test_an_open_object_never_mixes_two_versions(proxy):
    filesystem.write_bytes("s3://lab/changing", b"a" * 2**20)
    with filesystem.open_file("s3://lab/changing") as file:
        assert file.read(2) == b"aa"
        filesystem.write_bytes("s3://lab/changing", b"b" * 2**20)
        with pytest.raises(StorageError, match="changed while it was being read"):
            file.read()
