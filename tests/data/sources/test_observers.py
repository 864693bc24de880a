import re

import pytest

from texbias import InputError
from texbias.data.sources.observers import Observer, read_observers, write_observer

HEADER = "subj,session,trial,rt,object_response,category,condition,imagename\n"
ROWS = """subject-01,1,1,0.9,cat,cat,0,0001_s5n_s01_0_cat_00_cat3-clock1.png
subject-01,1,2,NaN,na,dog,0,0002_s5n_s01_0_dog_00_dog10-cat2.png
subject-01,1,3,1.1,oven,bird,0,0003_s5n_s01_0_bird_00_bird1-dog1.png
"""
CLEAN = HEADER + ROWS
DECISIONS = {"bird1-dog1": "oven", "cat3-clock1": "cat", "dog10-cat2": "na"}


def read_content(tmp_path, content):
    (path := tmp_path / "observer.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_observers(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("0.9", "0,9"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("01,1,2", "01,1.0,2"),
        "Cue conflict,,\n\n" + HEADER + ",,,,,,,\n" + ROWS + "\n",
        CLEAN.replace("object_response", "Object Response").replace(",na,", ",NA,").replace("oven", "Oven"),
        re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        CLEAN.replace("subject-01,1,2", HEADER + "subject-01,1,2"),
        CLEAN.replace("0001_s5n_s01_0_cat_00_", "C:\\stimuli\\cat\\"),
    ],
)
def test_spreadsheet_formats_are_read(tmp_path, content):
    assert read_content(tmp_path, content) == [Observer("subject-01", DECISIONS)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        (HEADER, "no trials"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("object_response", "answer"), "one column called object_response"),
        (CLEAN[:-30], "line 4: the imagename"),
        (CLEAN[:-5], "line 4: the imagename"),
        (CLEAN.replace("na,dog", "na,cat"), "line 3: the imagename"),
        (CLEAN.replace("oven", "ovn"), "line 4: the response 'ovn'.*Did you mean oven"),
        (CLEAN.replace("01,1,2", "01,,2"), "line 3: the session ''"),
        (HEADER + ROWS.splitlines()[1], "no responses"),
        (CLEAN + ROWS, "line 5: subject-01 has a duplicate trial of cat3-clock1"),
    ],
)
def test_invalid_file_raises_input_error(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content)


def test_each_subject_and_session_is_one_observer(tmp_path):
    observers = read_content(
        tmp_path, CLEAN + ROWS.replace("01,1,", "01,2,") + ROWS.replace("subject-01", "net")
    )
    assert [(observer.name, observer.session, observer.is_human) for observer in observers] == [
        ("subject-01", 1, True),
        ("subject-01", 2, True),
        ("net", 1, False),
    ]


def test_write_and_read_round_trip(tmp_path):
    observer = Observer('timm:a/../b,"c"', DECISIONS | {"pickup_truck1-sea_lion2": "sea_lion"})
    path = write_observer(observer, tmp_path)
    assert path.parent == tmp_path and path.read_text().startswith(HEADER)
    assert read_observers(path) == [observer]
