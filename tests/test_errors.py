import pytest

from tandemrl._errors import without_password


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:hunter2@db:5432/runs", "postgresql://ann:***@db:5432/runs"),
        ("mysql+pymysql://ann@corp:p@ss/w:rd#1@db/runs", "mysql+pymysql://ann@corp:***@db/runs"),
        ("redis://:1234@db", "redis://:***@db"),
        ("postgresql:/ann:two words@db", "postgresql:/ann:***@db"),
        ("'http://a:one@x',http://b:two@y failed", "'http://a:***@x',http://b:***@y failed"),
        ("postgresql://db/runs?user=ann&password=hunter2&x=1", "postgresql://db/runs?user=ann&password=***&x=1"),
        ("mssql:///?odbc_connect=UID%3Da%3BPWD%3Dhunter2%3BX", "mssql:///?odbc_connect=UID%3Da%3BPWD%3D***%3BX"),
        ("http://db:5000 is down: ask ann@corp", None),
        ("postgresql://ann@db:5432/runs", None),
        ("sqlite:///C:/ann@corp/mlflow.db", None),
    ],
)
def test_a_url_is_shown_without_its_password(text, shown):
    assert without_password(text) == (shown or text)


def test_the_pieces_of_a_password_that_a_parser_quotes_are_hidden_too():
    url = "postgresql://ann:Hunter@Two%21@db/runs"
    assert without_password("no host 'two%21@db' for Hunter@Two!", url) == "no host '***@db' for ***"
