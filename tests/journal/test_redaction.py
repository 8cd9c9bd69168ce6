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


@pytest.mark.parametrize(
    "key",
    [
        *("MYSQLPASSWORD", "clientsecret", "myapikey", "AUTHTOKEN", "DB_PASS", "MYSQL_PWD"),
        *("PASSWORDS", "SLACK_TOKENS", "TOKENS", "WANDB_KEYS", "WEBHOOKS"),
        *("GITLAB_TOKEN_CI", "TOKEN_PROD", "TOKEN2", "WANDB_KEY_OLD", "ALERT_WEBHOOK_URL"),
        *("TOKENS.staging", "TOKEN.registry", "KEYS.openai", "AUTH.header", "secrets.db.main"),
    ],
)
def test_names_are_found_as_people_write_them(key, monkeypatch):
    tree = SECRET
    for part in reversed(key.split(".")):
        tree = {part: tree}
    assert SECRET not in str(Redactor().value("", tree))
    assert SECRET not in Redactor().text(f"{key}={SECRET}")
    assert SECRET not in str(Redactor().arguments(["train.py", f"--{key}", SECRET]))
    monkeypatch.setenv(key, SECRET)
    assert Redactor().text(f"sent {SECRET}.") == "sent <redacted>."


def test_numbers_data_sets_and_paths_stay_everywhere(monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/home/Me/gcp.json")
    monkeypatch.setenv("SSH_AUTH_SOCK", "/tmp/ssh-Xa81/agent.7")
    monkeypatch.setenv("API_TOKEN_TTL", "270000")
    config = {
        "MIN_TOKEN": 250000,
        "TOKEN_BUDGET": "1234567",
        "STEPS": [250000, 270000],
        "TRAIN": ["hf_objects365v2train_subset_10k", "sk-SKU110K_Train_fixed_2020"],
        "ROOT": "/data/hf_CityscapesInstance_cache/v2",
        "CREDENTIALS": "/run/secrets/storage",
        "SECRETS": "conf/keys.yaml",
        "TOKEN_MIXER": {"_target_": "models.Mixer2D", "POOLING": "cross_attention", "NORM": "LayerNorm"},
        "SPECIAL_TOKENS": ["<|a|>"],
        "ADDED_TOKENS": ["[OBJ]"],
        "IGNORE_KEYS": ["head.fc1"],
        "SECRETARY": "bird-01",
        "MONKEY": "macaque-01",
        "FIRST_PASS": "coarse-01",
        "AUTHOR": "someone-01",
    }
    redactor = Redactor()
    assert redactor.value("", config) == config
    log = f"{yaml.safe_dump(config)} /home/Me/gcp.json /tmp/ssh-Xa81/agent.7 max_token=250000"
    assert redactor.text(log) == log


def test_a_password_that_is_a_word_or_a_number_leaves_names_paths_and_other_numbers_whole():
    redactor = Redactor()
    assert redactor.value("", {"PASSWORDS": ["balloon", 481516]}) == {"PASSWORDS": ["<redacted>"] * 2}
    assert redactor.text("balloon_val /data/balloon/a.png 0.481516 with balloon and 481516.") == (
        "balloon_val /data/balloon/a.png 0.481516 with <redacted> and <redacted>."
    )


@pytest.mark.parametrize(
    "key", ["/k7MDENG/bPxRfiCY+z8Qm1", "hf_" + "kQ" * 17, "sk-proj-x_9fKq2LmZ7vB4nT1cW8y"]
)
def test_a_key_that_resembles_a_path_or_a_name_is_still_hidden(key):
    assert key not in Redactor().text(f"secret={key}" if key[0] == "/" else f"using {key}")
