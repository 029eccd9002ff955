"""The docs' examples run, their commands parse, their links resolve, and tables are fresh."""

import doctest
import json
import re
import runpy
import shlex
from collections import Counter

import pytest
import torch

import tokensieve
from docs.generator import answers, pages
from tests.helpers import ROOT
from tokensieve import cli
from tokensieve.evaluation.quality import generated

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
REAL_MODEL = [pytest.mark.model, pytest.mark.long]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.S)


def shapes(**expected):
    return lambda names: {name: names[name].shape for name in expected} == expected


def a_qwen():
    from tests.integrations import vlms

    model, processor = vlms.load("qwen2_5_vl")
    frames = vlms.media("video1", 0).repeat(4, axis=0)
    inputs = vlms.process("qwen2_5_vl", "A video4 b", media=lambda *_: frames)
    return {"model": model, "processor": processor, "inputs": inputs, "frames": frames}


def decodes_as_generate_does(names):
    output = names["model"].generate(**names["pruned"], max_new_tokens=8, suppress_tokens=None)
    return torch.equal(output[:, -8:], torch.cat(names["answer"], 1))


def a_llava_and_clip():
    from transformers import CLIPConfig, CLIPModel

    from tests.integrations import vlms

    clip = CLIPModel(CLIPConfig(vision_config=vlms.VIT, text_config=vlms.VIT))
    model, inputs = vlms.load("llava")[0], vlms.process("llava", "An image here")
    return {"model": model, "inputs": inputs, "clip": clip, "words": torch.tensor([[1, 2, 3]])}


def a_llada():
    from tests.integrations.test_block_refinement import LLaDA2Pipeline, Model, both

    return {"pipe": LLaDA2Pipeline(Model(), both()[0])}


def a_masked_model():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 20}
    config = BertConfig(**sizes, num_attention_heads=1, mask_token_id=19, initializer_range=1.0)
    return {"model": BertForMaskedLM(config).eval(), "prompt": torch.tensor([[1, 19, 3]])}


def generates_with_and_without_a_shift(names):
    """It must be LLaDA's rule, written plainly, and must leave the prompt's mask token alone."""
    model, prompt = names["model"], names["prompt"]
    tokens = torch.cat([prompt[0], torch.full((5,), 19)])
    for block in [range(3, 6)] * 3 + [range(6, 8)] * 2:
        confidence, predicted = model(tokens[None]).logits[0, :, :19].softmax(1).max(1)
        best = max((i for i in block if tokens[i] == 19), key=confidence.__getitem__)
        tokens[best] = predicted[best]
    plain = names["generate"](model, prompt, 5, 3)
    model.cls.register_forward_hook(lambda _, inputs, logits: logits.roll(-1, 1))
    shifted = names["generate"](model, prompt, 5, 3, shift=1)
    answers = torch.cat([names["llada"], names["dream"]])
    finished = answers.shape == (2, 64) and 19 not in answers
    return finished and plain.tolist() == shifted.tolist() == [tokens[3:].tolist()]


def a_voice():
    from tests.integrations import voices

    return {"model": voices.with_codec(voices.tiny())}


def a_pipeline():
    from tests.integrations import families

    host = families.Host("wan")
    embeddings = host.request()
    del embeddings["num_inference_steps"]

    class Pipeline(type(host.pipeline)):
        """The real one, given embeddings in place of a text encoder."""

        computed = families.watch(host.blocks[-1])

        def __call__(self, prompt, **options):
            return super().__call__(**embeddings, **options)

    return {"pipeline": Pipeline(**host.pipeline.components), "prompt": "A rabbit."}


def runs_only_the_computed_steps(names):
    computed = sum(not row.skipped for row in names["cache"].report())
    return len(names["pipeline"].computed) == computed < 50


def gives_the_table_on_its_page(names):
    """The times belong to one machine, but the steps and the PSNRs must be those on the page."""
    table, report = blocks("step-cache.md", "text")
    rows = [re.split(r"\s{2,}", line) for line in table.splitlines()[3:]]
    shown = [float(row[column]) for row in rows for column in (1, 3, 4, 6)]
    runs = [each for run in names["results"].runs for each in (run, run.rival)]
    measured = [figure for run in runs for figure in (run.steps, run.psnr["image"])]
    errors = [float(line.split()[2]) for line in report.splitlines()[3:]]
    reported = [row.error for row in names["caches"]["first block"].report()[1:6]]
    return (measured, reported) == (pytest.approx(shown, abs=0.1), pytest.approx(errors, abs=1e-4))


def a_mochi():
    import diffusers

    sizes = {"pooled_projection_dim": 8, "text_embed_dim": 8, "time_embed_dim": 8, "num_layers": 3}
    model = diffusers.MochiTransformer3DModel(num_attention_heads=2, attention_head_dim=8, **sizes)
    return {"transformer": model}


def skips_after_its_warm_up(names):
    from tests.integrations import families

    model, latents = names["transformer"], torch.ones(1, 12, 1, 2, 2)
    computed = families.watch(model.transformer_blocks[-1])
    with torch.no_grad(), names["cache"].request(4):
        for time in (900.0, 899.99, 899.98, 899.97):
            model(latents, torch.ones(1, 3, 8), torch.tensor([time]), torch.ones(1, 3).bool())
    return len(computed) == 3


CITIES = ["Berlin", "Madrid", "Tokyo"]
# For each example of a page: what it takes for granted, and what must hold after it.
EXAMPLES = {
    "README.md": [
        (dict, lambda names: re.search("rabbit|bunny", names["answer"])),
        (dict, shapes(kept=(1568, 3584), picks=(32, 49))),
    ],
    "cdpruner.md": [(dict, shapes(kept=(144, 4096)))],
    "diffusers.md": [
        (a_pipeline, runs_only_the_computed_steps),
        (a_mochi, skips_after_its_warm_up),
    ],
    "divprune.md": [(dict, shapes(kept=(64, 4096), picks=(8, 49)))],
    "encoder.md": [(a_qwen, lambda names: names["both"].computed < 1)],
    "evs.md": [(dict, shapes(kept=(256, 576), exactly=(200, 576)))],
    "integrations.md": [(a_voice, lambda names: len(names["audio"]) == 2)],
    "patch-attention.md": [(dict, shapes(output=(8, 12, 64), log_sum_exp=(8, 12)))],
    "patch-merge.md": [(dict, shapes(rows=(2, 799, 768), features=(2, 1024, 768)))],
    "patch-reuse.md": [(dict, shapes(results=(18, 768), features=(8, 16, 768)))],
    "pixelprune.md": [(dict, shapes(tokens=(8, 6, 3072), kept=(6, 3072)))],
    "ref2va.md": [(dict, shapes(visual=(16, 96), audio=(80, 32)))],
    "step-cache.md": [
        (dict, shapes(video=(1, 300, 64), audio=(1, 20, 32))),
        (dict, gives_the_table_on_its_page),
    ],
    "streams.md": [
        (
            dict,
            lambda names: re.findall("Berlin|Madrid|Tokyo", "".join(names["replies"])) == CITIES,
        ),
        (dict, lambda names: names["shares"][1] < 0.5 < names["shares"][0]),
    ],
    "text-diffusion.md": [
        (dict, lambda names: names["MASK"] not in names["tokens"]),
        (a_masked_model, generates_with_and_without_a_shift),
        (a_llada, lambda names: type(names["pipe"].scheduler).__name__.startswith("Fused")),
        (dict, shapes(tokens=(2, 32))),
    ],
    "transformers.md": [
        (dict, lambda names: "suit" in names["answer"]),
        (a_llava_and_clip, lambda names: (~names["pruned"].kept).sum() == 8),
        (a_qwen, lambda names: (~names["pruned"].kept).sum() == 12),
        (a_qwen, lambda names: names["sheet"].width > 2 * 384),
        (a_qwen, decodes_as_generate_does),
        (a_qwen, lambda names: "And then?" in names["processor"].decode(names["second"][0][0])),
    ],
    "unmask.md": [
        (dict, shapes(first=(8, 25), second=(8, 18))),
        (dict, shapes(alone=(1, 8, 10))),
        (dict, shapes(tokens=(2, 8, 5))),
    ],
    "vidcom2.md": [(dict, shapes(kept=(256, 576)))],
}


@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, marks=REAL_MODEL if ".from_pretrained(" in code else ())
        for page in PAGES
        if page
        not in ("adding-a-kernel.md", "testing.md", "vendoring.md")  # Each has its own test.
        for index, code in enumerate(blocks(page, "py(?:thon)?"))
    ],
)
def test_example(page, index, tmp_path, monkeypatch):
    given, holds = EXAMPLES[page][index]
    file = tmp_path / "example.py"  # Triton reads a kernel's source from its file.
    file.write_text(blocks(page, "py(?:thon)?")[index], "utf-8")
    monkeypatch.chdir(ROOT)
    assert holds(runpy.run_path(str(file), given()))


@pytest.mark.parametrize("algorithm", tokensieve.__all__)
def test_docstring_examples(algorithm):
    module, runner = getattr(tokensieve, algorithm), doctest.DocTestRunner()
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            globs = {**vars(module), "torch": torch}
            for example in doctest.DocTestFinder().find(value, globs=globs):
                runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)


def test_commands_parse():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [line for line in lines if line.startswith("tokensieve ") and "[a" not in line]
    assert len(commands) > 10
    for command in commands:
        cli._parser().parse_args(shlex.split(command.partition("&&")[0], comments=True)[1:])


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for link in re.findall(r"\]\((?!http)(\S+?)\)", PAGES[page].read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert page == "README.md" or f"(docs/{page})" in PAGES["README.md"].read_text("utf-8")


def test_the_quality_page_counts_each_settings_right_answers_in_each_group():
    results = json.loads((ROOT / "perf/results/quality/cpu.json").read_bytes())
    assert results["finished"]
    assert {pair["group"] for pair in results["pairs"]} == {*generated.GROUPS}
    for media in ("videos", "images"):
        pairs = [x for x in results["pairs"] if x["is_video"] == (media == "videos")]
        section = answers.render(results).partition(f"Right answers about {media}\n\n")[2]
        lines = section.partition("\n\n")[0].splitlines()[2:]
        assert len(lines) == len(pairs[0]["variants"])
        for place, line in enumerate(lines):
            right = Counter()
            for pair in pairs:
                right[pair["group"]] += pair["variants"][place]["right"]
            shown = [int(cell.split()[0]) for cell in line.split("|")[2 : len(right) + 3]]
            assert shown == [*right.values(), right.total()]


def test_the_pages_show_the_committed_results():
    for page, expected in pages.updated(ROOT / "docs").items():
        assert "\n|" in expected.partition("<!-- `make docs` generates")[2]
        assert page.read_text("utf-8") == expected, "run make docs"
