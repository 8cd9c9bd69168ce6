import pytest
import yaml

from d2_tracking.journal.redaction import Redactor, without_credentials

SECRET = "s3cr3t-Value-99"


@pytest.mark.parametrize(
    "key",
    [
        "API_TOKEN",
        "wandb.api_key",
        "db.password",
        "AWS_SECRET_ACCESS_KEY",
        "hfToken",
        "train.credentials.user",
        "TOKEN",
        "API_KEYS",
        "API_TOKEN_PROD",
        "API_KEY.roboflow",
    ],
)
def test_a_secret_is_hidden_under_its_key_and_from_then_on_everywhere(key):
    redactor = Redactor()
    assert redactor.value("", {key: SECRET}) == {key: "<redacted>"}
    assert redactor.text(f"curl x{SECRET}y") == "curl x<redacted>y"


def test_what_only_sounds_like_a_secret_stays():
    config = {
        "NUM_TOKENS": 1000000,
        "use_cls_token": True,
        "eos_token": "</s>",
        "TOKENIZER": "bert-base",
        "KEYPOINT_ON": "yes",
        "CHECKPOINT_KEY": "teacher",
        "TOKEN_FILE": "/run/token",
        "API_TOKEN": "",
        "WEIGHTS": "detectron2://ImageNetPretrained/MSRA/R-50.pkl",
    }
    assert Redactor().value("", config) == config
    line = "iter: 19  loss_token: 0.4312  lr: 2e-05  ssh://git@host/repo mask-rcnn-with-a-very-long-name"
    assert Redactor().text(line) == line


@pytest.mark.parametrize(
    "text",
    [
        f"https://me:{SECRET}@host/repo.git",
        f"https://host/w.pth?a=1&sig={SECRET}",
        f"https://host/w.pth?access_token={SECRET}&b=2",
        f"Namespace(api_key='{SECRET}')",
        f"opts=['MY.TOKEN', '{SECRET}']",
        f"  PASSWORD: {SECRET}",
        f"Authorization: Bearer {SECRET}",
        f"Authorization: Token {SECRET}",
        f"PASSWORD: 'it''s {SECRET}'",
        f"hf_{SECRET}aaaaaaaaaaaa",
    ],
)
def test_secrets_in_text_are_hidden(text):
    assert SECRET not in Redactor().text(text)


@pytest.mark.parametrize(
    "words", [["--token", SECRET], [f"--api-key={SECRET}"], ["MY.SECRET", SECRET], [f"train.token={SECRET}"]]
)
def test_secrets_in_arguments_are_hidden(words):
    hidden = Redactor().arguments(["train.py", "--resume", *words, "SEED", "3"])
    assert hidden == [
        "train.py",
        "--resume",
        *(word.replace(SECRET, "<redacted>") for word in words),
        "SEED",
        "3",
    ]


@pytest.mark.parametrize(
    ("url", "usable"),
    [
        (f"https://me:{SECRET}@host/repo.git", "https://host/repo.git"),
        (f"ssh://git:{SECRET}@host:22/repo", "ssh://git@host:22/repo"),
        ("git@host:me/repo.git", "git@host:me/repo.git"),
        (f"postgresql://db/runs?password={SECRET}&sslmode=require", "postgresql://db/runs?sslmode=require"),
        (f"mssql+pyodbc:///?odbc_connect=PWD%3D{SECRET}", "mssql+pyodbc:///"),
        (f"http://host:5000?token={SECRET}", "http://host:5000"),
        ("sqlite:////my job/mlflow.db", "sqlite:////my job/mlflow.db"),
    ],
)
def test_a_url_loses_its_credentials_and_stays_usable(url, usable):
    assert without_credentials(url) == usable


def test_secrets_of_the_environment_are_known(monkeypatch):
    monkeypatch.setenv("CLEARML_API_SECRET_KEY", SECRET)
    assert Redactor().text(f"failed with {SECRET}") == "failed with <redacted>"


def test_a_secret_is_known_as_yaml_writes_it():
    config = {"PRIVATE_KEY": f"BEGIN\n{SECRET}\nEND", "HEADERS": [["Authorization", f"it's{SECRET[::-1]}"]]}
    (redactor := Redactor()).value("", config)
    logged = redactor.text(yaml.safe_dump({"other": list(config.values())}, default_style="'"))
    assert SECRET not in logged and SECRET[::-1] not in logged


def test_a_word_that_a_model_calls_its_token_stays_everywhere_else():
    redactor = Redactor()
    redactor.value("", {"PROMPT": {"INIT_TOKEN": "person"}, "API_TOKEN": "letmein"})
    assert redactor.text("person_train letmein") == "person_train <redacted>"


@pytest.mark.parametrize(
    ("code", "found"),
    [
        (f'API_TOKEN = "{SECRET}"', True),
        (f"+login(password='{SECRET}')", True),
        (f'os.environ["ROBOFLOW_API_KEY"] = "{SECRET}"', True),
        (f'api_key: str = "{SECRET}"', True),
        ('token = os.environ.get("API_TOKEN", "default")', False),
        ('login(password=args.password, api_key=f"{prefix}")', False),
        ('cfg.INIT_TOKEN = "person"', False),
    ],
)
def test_code_holds_a_secret_only_as_a_literal(code, found):
    assert Redactor().finds_secret_in(code) == found
