"""A `Conditioning` through FastVideo's Parquet columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import assert_same, randn
from tokensieve.ref2va import Conditioning, ReferenceInfo

TENSORS = ["text_embedding", "text_token_tags", "visual_anchor", "audio_anchor"]
SIZES = ["num_latent_frames", "latent_height", "latent_width", "num_audio_latents"]
REFERENCE = pa.struct(
    {"media_type": pa.string(), "has_audio": pa.bool_(), **dict.fromkeys(SIZES, pa.int64())}
)
SCHEMA = pa.schema(
    {
        "schema_version": pa.string(),
        "text_token_tags": pa.list_(pa.int64()),
        "references": pa.list_(REFERENCE),
        **{
            f"{name}_{part}": kind
            for name in ("text_embedding", "ref_visual_anchor", "ref_audio_anchor")
            for part, kind in [
                ("bytes", pa.binary()),
                ("shape", pa.list_(pa.int64())),
                ("dtype", pa.string()),
            ]
        },
    }
)


def sample(*references):
    infos = tuple(ReferenceInfo(*fields) for fields in references)
    visual = randn(96, sum(info.visual_rows for info in infos)).T
    audio = randn(sum(info.audio_rows for info in infos), 32)
    return Conditioning(randn(3, 5120), torch.tensor([0, 1, 1]), visual, audio, infos)


FULL = sample(
    ("image", False, 1, 2, 4, 0), ("video", True, 2, 4, 2, 3), ("audio", True, 0, 0, 0, 1)
)


def test_rows_survive_a_parquet_file(tmp_path):
    samples = [FULL, sample(), sample(("video", False, 2, 2, 2, 0))]
    rows = [each.to_row() for each in samples]
    assert set(rows[0]) == set(SCHEMA.names)
    table = pa.Table.from_pylist(rows, SCHEMA).append_column("caption", [["a", "b", "c"]])
    pq.write_table(table, tmp_path / "shard.parquet")

    for row, original in zip(
        pq.read_table(tmp_path / "shard.parquet").to_pylist(), samples, strict=True
    ):
        restored = Conditioning.from_row(row)
        assert restored.references == original.references
        assert_same(*([getattr(x, name) for name in TENSORS] for x in (restored, original)))
    assert (rows[1]["ref_visual_anchor_shape"], rows[1]["ref_audio_anchor_shape"]) == (
        [0, 96],
        [0, 32],
    )


def test_the_columns_hold_what_fastvideo_reads():
    row = FULL.to_row()
    assert row["schema_version"] == "minimax_h3_ref2va_precomputed_v1"
    assert (row["ref_visual_anchor_shape"], row["ref_audio_anchor_shape"]) == ([6, 96], [8, 32])
    values = torch.frombuffer(bytearray(row["ref_visual_anchor_bytes"]), dtype=torch.float32)
    assert_same([values], [FULL.visual_anchor.flatten()])


@pytest.mark.parametrize("form", [np.uint8, torch.tensor])
def test_sizes_from_numpy_and_torch_become_pythons(form):
    info = ReferenceInfo("video", form(1) > 0, *map(form, (4, 16, 16, 1)))  # 256 rows wrap a byte.
    tensors = FULL.text_embedding, FULL.text_token_tags, randn(256, 96), randn(2, 32)
    (entry,) = Conditioning(*tensors, (info,)).to_row()["references"]
    assert repr(list(entry.values())) == "['video', True, 4, 16, 16, 1]"


def with_reference(**fields):
    first, second, third = FULL.to_row()["references"]
    return {"references": [first, {**second, **fields}, third]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"schema_version": "v2"}, ValueError, "schema_version must be .* got 'v2'"),
        ({"references": None}, TypeError, "'references' must hold list, got NoneType"),
        ({"text_embedding_dtype": "float16"}, ValueError, "must be 'float32', got 'float16'"),
        ({"ref_audio_anchor_bytes": b"abc"}, ValueError, "must hold 1024 bytes .* got 3"),
        ({"ref_audio_anchor_shape": [-8, -32]}, ValueError, "at least 0, got -8"),
        ({"ref_visual_anchor_shape": [12, 48]}, ValueError, r"\[6, 96\], .* got \[12, 48\]"),
        ({"text_embedding_shape": [6, 2560]}, ValueError, r"5120\], got \[6, 2560\]"),
        ({"text_token_tags": [0, 1, -1]}, ValueError, r"text_token_tags\[2\] .* got -1"),
        (with_reference(fps=24), ValueError, "reference 1 must have the fields"),
        (with_reference(latent_height=5), ValueError, "does not divide the latent of reference 1"),
        (with_reference(latent_width=0), ValueError, "latent_width of reference 1 .* at least 1"),
        (with_reference(has_audio=False), ValueError, "num_audio_latents of reference 1 .* got 3"),
        (with_reference(media_type="image"), ValueError, "has_audio of reference 1 .* True"),
        (with_reference(num_audio_latents=4), ValueError, r"\[10, 32\], .* \[0, 8, 2\] rows"),
        ({"references": FULL.to_row()["references"][2:]}, ValueError, "needs an image or a video"),
    ],
)
def test_a_bad_row_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        Conditioning.from_row({**FULL.to_row(), **change})


def test_a_missing_column_is_named():
    row = FULL.to_row()
    del row["ref_audio_anchor_shape"]
    with pytest.raises(ValueError, match="no column 'ref_audio_anchor_shape'"):
        Conditioning.from_row(row)
