"""`show --html`, which a `Run` also displays in a notebook."""

import base64
import io
import math
from xml.etree import ElementTree

import PIL.Image
import pytest
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import default_setup
from detectron2.evaluation import COCOEvaluator

from d2_tracking import Run, track
from d2_tracking.analysis import run_page
from d2_tracking.analysis.evaluations import RecordedEvaluation
from d2_tracking.core.naming import Name
from d2_tracking.journal.folder import Save
from d2_tracking.journal.progress import Progress
from d2_tracking.journal.records import Config, Confusion, Image, Origin, Scalars, Table, Text
from tests.features.reports import scenes
from tests.support import scored, scripts
from tests.support.written import Written

ODD = '<script>"a"&amp;</script>{{ 1 }}$x$\x1b\u202e'
SPELLED = '<script>"a"&amp;</script>{{ 1 }}$x$\\x1b\\u202e'


def page_of(directory):
    return ElementTree.fromstring(Run.open(directory)._repr_html_())


def words(element):
    return " ".join("".join(element.itertext()).split())


def result_of(page):
    terms = page.find("dl")
    return dict(zip(map(words, terms.iter("dt")), map(words, terms.iter("dd")), strict=True))


def tables(page):
    return [[list(map(words, row)) for row in table.iter("tr")] for table in page.iter("table")]


def test_a_training_tells_its_checkpoint_and_how_to_repeat_it(in_process, cli, monkeypatch):
    (in_process / "train.py").write_text("print('train')")
    monkeypatch.setattr("sys.argv", ["train.py", "--flag", "a b"])
    with track(tags=["first"]):
        scored.Trainer([10, 30, 20]).train()
    cli("show", "out", "--html", "new/page.html")
    document = (in_process / "new/page.html").read_text(encoding="utf-8")
    assert Run.open("out")._repr_html_() in document
    page = page_of("out")
    headings = list(map(words, page.iter("h2")))
    assert headings == ["Result", "Curves", "Evaluation: val/bbox", "How to repeat it"]
    result = result_of(page)
    assert result["Score"] == "bbox/AP 30 on val, with model_0000019."
    assert result["Checkpoint to use"].startswith("model_0000019, which has the highest bbox/AP")
    assert ["SOLVER.MAX_ITER", "40000", "30"] in tables(page)[-1]
    assert [pre.text for pre in page.iter("pre")][:2] == ["python train.py --flag 'a b'", "print('train')"]
    assert "Tags: first" in words(page) and "detectron2" in map(words, page.iter("dt"))


def test_a_report_is_whole_and_needs_no_other_file(in_process, scenes_set):
    with track() as run:
        default_setup(scripts.config(), None)
        scenes.evaluate(COCOEvaluator("scenes", ("bbox", "segm")))
    page = page_of("out")
    best = max(reversed(run.table("scenes/bbox/thresholds")), key=lambda row: row["F1"])
    assert result_of(page)["Score threshold"].startswith(
        f"{best['threshold']}, as MODEL.ROI_HEADS.SCORE_THRESH_TEST. It gives a precision of "
        f"{best['precision']:.1f} % and a recall of {best['recall']:.1f} %"
    )
    assert words(page.find(".//tr[@class='marked']/td")) == str(best["threshold"])
    classes = next(table for table in tables(page) if table[0][0] == "class")
    weakest_first = sorted(
        run.per_class("scenes"), key=lambda row: math.inf if row["AP"] is None else row["AP"]
    )
    assert [row[0] for row in classes[1:]] == [row["class"] for row in weakest_first]
    parts = list(map(words, page.iter("h3")))
    assert [parts.count(part) for part in ("Kinds of error", "Confusion matrix", "Worst images")] == [2, 1, 1]

    sources = [image.get("src").removeprefix("data:image/jpeg;base64,") for image in page.iter("img")]
    sizes = [PIL.Image.open(io.BytesIO(base64.b64decode(source))).size for source in sources]
    assert sizes == [PIL.Image.open(image["path"]).size for image in run.images()] and len(sizes) > 4
    assert not [each for each in page.iter() if each.tag in ("script", "link") or "href" in each.attrib]


@pytest.mark.parametrize(
    "name", [Name(), Name(after="_2"), Name("ema/", "_TTA"), Name("ema_"), Name("student/", "_2", "bbox")]
)
def test_the_pictures_of_any_evaluation_name_are_found(name):
    assert RecordedEvaluation(None, "", "val", name.series("bbox"), None, None)._picture_suffix == name.suffix


@pytest.fixture
def pictured(tmp_path):
    run = Written(tmp_path).put("sem_seg/mIoU", {9: 1.0})
    for number in (1, 2, 3):
        PIL.Image.effect_noise((40, 30), 50).convert("RGBA").save(run.folder.path / f"{number}.png")
        name = f"val/sem_seg/predictions/{number}"
        run.add(Image(iteration=9, name=name, path=f"{number}.png", width=40, height=30))
    return run


def test_pictures_that_are_gone_or_damaged_are_counted(pictured):
    (pictured.folder.path / "1.png").unlink()
    (pictured.folder.path / "2.png").write_bytes((pictured.folder.path / "2.png").read_bytes()[:200])
    page = page_of(pictured.directory)
    assert len(page.findall(".//img")) == 1 and "2 of these 3 pictures are left out" in words(page)


def test_pictures_stop_when_the_page_is_full(pictured, monkeypatch):
    monkeypatch.setattr(run_page, "_PICTURE_BYTES", 10)
    assert "2 of these 3 pictures are left out" in words(page_of(pictured.directory))


def test_the_validation_loss_is_beside_the_training_loss(tmp_path):
    terms = {f"loss_{number}": 1.0 for number in range(30)}
    Written(tmp_path).add(
        Scalars(iteration=9, values=terms | {"total_loss": 30, "validation/total_loss": 31})
    )
    totals, others = map(words, page_of(tmp_path).iter("figure"))
    assert totals.endswith("■ total_loss: 30 ■ validation/total_loss: 31")
    assert others.endswith("20 more are not drawn.")


def test_many_classes_are_folded_and_none_is_lost(tmp_path):
    scores = {f"bbox/AP-class {number}": 1203.0 - number for number in range(1203)}
    Written(tmp_path).add(Scalars(iteration=9, values={"bbox/AP": 5.0, **scores}))
    page = page_of(tmp_path)
    shown, folded = (table for table in tables(page) if table[0][0] == "class")
    assert shown[1] == ["class 1202", "1.0"] and (len(shown), len(folded)) == (11, 1194)
    assert words(page.find(".//details/summary")) == "1,193 more classes"


def test_a_best_score_without_a_checkpoint_is_not_passed_off_as_the_checkpoints(tmp_path):
    run = Written(tmp_path, max_iteration=30).put("bbox/AP", {19: 30.0, 30: 20.0})
    (tmp_path / "model_final.pth").touch()
    run.folder.note_saved(Save("model_final.pth", iteration=29))
    run.end()
    expected = "bbox/AP 20 on val, with model_final. The best was 30, at iteration 19."
    assert result_of(page_of(tmp_path))["Score"] == expected


def test_a_second_models_score_is_not_credited_to_the_checkpoint(in_process):
    class Trainer(scored.Trainer):
        def test(self, cfg, model):
            return super().test(cfg, model) | {"ema": scripts.evaluate(scripts.Net(), 99.0, cfg=cfg)}

    with track():
        Trainer([10]).train()
    said = [text for text in map(words, page_of("out").iter("p")) if text.startswith("At iteration")]
    assert said == [
        "At iteration 10, with model_final.",
        "At iteration 10, with a second model, such as an EMA.",
    ]


def test_a_run_that_only_evaluates_names_the_weights(in_process):
    DetectionCheckpointer(scripts.Net(), ".").save("theirs")
    with track(journal_dir="out"):
        scripts.evaluate(scripts.loaded("theirs.pth"), 5.0)
    result = result_of(page_of("out"))
    assert result["Score"].endswith("theirs.pth.") and "Checkpoint to use" not in result


def test_a_large_matrix_has_its_commonest_mix_ups_listed(tmp_path):
    labels = [*"abcdefghijkl", "background"]
    counts = [[9] + [0] * 11 + [50] for _ in labels]
    counts[2][1] = 20
    matrix = Confusion(iteration=9, name="val/bbox/confusion matrix", labels=labels, counts=counts)
    Written(tmp_path).put("bbox/AP", {9: 1.0}).add(matrix)
    *_, whole, mix_ups = tables(page_of(tmp_path))
    assert whole[3] == ["c", "9", "20", *[""] * 10, "50"]
    assert mix_ups[:3] == [["true", "predicted", "count"], ["c", "b", "20"], ["b", "a", "9"]]


def test_an_imported_run_says_so_and_has_its_classes(tmp_path, cli):
    row = '{"iteration": 19, "total_loss": 1.0, "bbox/AP": 7.0, "bbox/AP-cat": 3.0}\n'
    (tmp_path / "metrics.json").write_text(row)
    cli("import", tmp_path)
    page = page_of(tmp_path)
    assert "It was imported" in words(page) and "This evaluation has no report" in words(page)
    assert [["class", "AP (%)"], ["cat", "3.0"]] in tables(page)


def test_a_live_run_that_has_recorded_nothing_has_a_page(tmp_path):
    Written(tmp_path)
    page = page_of(tmp_path)
    assert "This is its state at" in words(page) and "The command and the code are not known" in words(page)
    assert result_of(page)["Score"] == "The run has no AP, mIoU or PQ yet."


def test_only_a_resume_that_differs_is_listed(tmp_path):
    run = Written(tmp_path).add(Origin(command=["a.py"], script="/a.py"))
    for iteration in (10, 20):
        run.end("stopped").begin(iteration=iteration).add(
            Origin(command=["a.py", "--resume"], script="/a.py")
        )
    page = page_of(tmp_path)
    assert [pre.text for pre in page.iter("pre")] == ["python a.py", "python a.py --resume"]
    assert list(map(words, page.iter("h3"))) == ["Resumed at iteration 10"]


def test_users_text_stays_text(tmp_path, cli):
    run = Written(tmp_path, ODD, test_sets=[ODD], tags=[ODD])
    run.add(
        Scalars(iteration=9, values={f"loss {ODD}": math.nan, "bbox/AP": 1.0, f"bbox/AP-{ODD}": 1.0}),
        Confusion(iteration=9, name=f"{ODD}/bbox/confusion matrix", labels=[ODD], counts=[[1]]),
        Table(iteration=9, name=f"{ODD}/bbox/suspect labels", columns=["file"], rows=[[ODD]]),
        Text(iteration=9, name="report", text=f"{ODD}\n\t{ODD}", finding="bad_sample"),
        Origin(
            command=[ODD], script=ODD, cwd=ODD, commit=ODD, diff=ODD, omission=ODD, environment={ODD: ODD}
        ),
        Config(text=ODD, parameters={}),
    ).end("failed", f"{ODD}\n{ODD}")
    Progress(key="", url=f"javascript:{ODD}").save(run.folder, "tensorboard")
    cli("show", tmp_path, "--html", tmp_path / "page.html")
    page = ElementTree.parse(tmp_path / "page.html").getroot()
    assert not [each for each in page.iter() if each.tag in ("script", "a")]
    text = "".join(page.itertext())
    assert text.count("<script>") == text.count(SPELLED) > 20
    assert f"\t{SPELLED}" in [pre.text for pre in page.iter("pre")]
    assert result_of(page.find("body/div"))["Why it ended"].startswith(SPELLED)


def test_a_wrong_call_writes_nothing(tmp_path, cli):
    Written(tmp_path).end()
    assert (
        "neither --watch nor --json" in cli("show", tmp_path, "--html", tmp_path / "a", "--json", code=2).err
    )
    assert "Is a directory" in cli("show", tmp_path, "--html", tmp_path, code=2).err
    assert not (tmp_path / "a").exists()
