"""Splits and configs, against `datasets` itself."""

import json
import os
import random
from collections import defaultdict

import pytest
from support.commands import status
from support.layouts import parquet_of, tar_of, texts, write

import shardencode
from shardencode.errors import UsageError
from shardencode.options import build
from shardencode.sources.parquet import ParquetSource
from shardencode.sources.splits import split_by_name


def card(*configs):
    return f"---\r\nconfigs: {json.dumps(configs)}\r\n---\r\n# A dataset\r\n"


def listed(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def write_dataset(names, readme=None, folder="in"):
    write({f"{name}.parquet": parquet_of([{"key": name, "text": name}]) for name in names}, folder)
    write({"README.md": readme} if readme else {}, folder)


def ours(folder="in", config=None):
    source, files = build(ParquetSource, {"path": folder, "config": config}, "input"), defaultdict(set)
    for shard in source.plan([], lambda entries: entries).shards:
        files[shard.split].add(shard.part[0])
    return files


def theirs(folder="in", config=None):
    import datasets

    root = os.path.abspath(folder)
    builder = datasets.load_dataset_builder(root, config, cache_dir="cache")
    return {str(s): {os.path.relpath(path, root) for path in paths} for s, paths in builder.config.data_files.items()}


@pytest.mark.parametrize(
    "names",
    [
        "train/part-00000-of-00001 test/part-00000-of-00001",
        "data/train-00000-of-00002 data/train-00001-of-00002-abc data/test_hard-00000-of-00001 extra/val",
        "data/2020-00000-of-00001 data/a.b-00000-of-00001",
        "en/train-00000-of-00001 en/validation-00000-of-00001 de/train-00000-of-00001",
        "part-00000-of-00002 part-00001-of-00002",
        "train-00000-of-00001 custom-00000-of-00001",
        "test/train-0 training/test-0 evaluation/0 loose",
        "train2017/0 val2017/0 pretrain/0 contest/0",
        "my_dev_set x.train.0 valid1",
        "00000 00001 __pycache__/2 .hidden",
    ],
)
@pytest.mark.slow
def test_splits_by_layout(names):
    write_dataset(names.split())
    assert ours() == theirs()


@pytest.mark.slow
def test_a_file_that_datasets_finds_in_one_split_is_in_that_one_in_any_letter_case():
    from datasets.data_files import DataFilesDict, get_data_patterns

    words = ["train", "test", "val", "valid", "dev", "eval", "evaluation", "training"]
    chance, compared = random.Random(0), 0

    def name():
        parts = [chance.choice(["set", "part", "x", "7"]), chance.choice(words)][: chance.choice([1, 2])]
        return chance.choice(["-", "_", ".", " ", "0"]).join(chance.sample(parts, len(parts)))

    for number in range(20):
        names = {"/".join(name() for _ in range(chance.choice([1, 2]))) for _ in range(3)}
        write(dict.fromkeys((f"{each}.parquet" for each in names), ""), root := os.path.abspath(str(number)))
        write(dict.fromkeys((f"{each.title()}.parquet" for each in names), ""), f"{root}x")
        found = {split: {name.lower() for name in files} for split, files in ours(f"{root}x").items()}
        for split, paths in DataFilesDict.from_patterns(get_data_patterns(root), root).items():
            assert found[split] == {os.path.relpath(path, root) for path in paths}
            compared += len(paths)
    assert compared > 20


@pytest.mark.parametrize(
    "splits",
    [
        {"Train": "train", "Test": "test"},
        {"00000": "train", "Test": "test"},
        {"data/Train-00000-of-00001": "train", "data/TEST-00000-of-00001": "test"},
        {"train_test_split/train": "train", "train_test_split/test": "test"},
        {"train/0": "train", "Test": "test", "train": None},
        {"split=train/0": "train", "split=test/0": "test"},
    ],
)
def test_no_file_is_in_two_splits_and_none_that_is_held_out_is_in_train(splits):
    write_dataset(splits)
    found = {(name.removesuffix(".parquet"), split) for split, names in ours().items() for name in names}
    assert found == {(name, split) for name, split in splits.items() if split}


FILES = ["en/train-0", "en/test-0", "en/deep/more", "de/a", "de/b", "extra"]
EN = {"config_name": "en", "data_files": listed(train=["en/train-*", "./en/deep/**"], holdout="en/test-[0-9].parquet")}
DE = {"config_name": "de", "data_files": "de/*.parquet"}


@pytest.mark.parametrize(
    ("configs", "chosen"),
    [
        ([EN], None),
        ([EN, DE], "de"),
        ([EN, DE | {"default": True}], None),
        ([DE, EN | {"config_name": "default"}], None),
        ([{"config_name": "en", "data_dir": "en"}, DE], "en"),
        ([DE, {"config_name": "some", "data_dir": "de", "data_files": ["a.parquet"]}], "some"),
        ([{"config_name": "default", "data_files": listed(all="**/*.parquet", test="de/b*")}], None),
    ],
)
@pytest.mark.slow
def test_splits_by_the_cards_configs(configs, chosen):
    write_dataset(FILES, card(*configs))
    assert ours(config=chosen) == theirs(config=chosen)


@pytest.mark.parametrize(
    ("readme", "config", "message"),
    [
        (card(EN, DE), None, "has the configs en, de, and no default. Set input.config"),
        (card(EN, DE), "dee", "Did you mean de"),
        (card(DE | {"data_files": "fr/*"}), None, "names none of the files"),
        (card(DE | {"data_files": [{"path": "de/*"}]}), None, "missing required field `split`"),
        ("---\nconfigs: [\n---\n", None, "YAML is not valid"),
    ],
)
def test_a_card_that_decides_nothing_is_refused(readme, config, message):
    write_dataset(FILES, readme)
    with pytest.raises(UsageError, match=message):
        ours(config=config)


def keys(split):
    return [sample["__key__"] for sample in shardencode.Dataset("out", split=split)]


def test_a_run_stores_each_split_and_says_what_it_leaves_out():
    write_dataset(["train/part-00000-of-00001", "Test/part-00000-of-00001", "loose"])
    assert "in no split of this config: loose.parquet" in texts("parquet")
    assert (keys("train"), keys("test")) == (["train/part-00000-of-00001"], ["Test/part-00000-of-00001"])


def test_a_new_file_takes_no_finished_shard_out_of_its_split():
    write_dataset(["00000"])
    texts("parquet")
    write_dataset(["train"])
    assert "keeps those that it had for 00000" in texts("parquet")
    assert (keys("train"), status("out")["shards"]["done"]) == (["00000", "train"], 2)


@pytest.mark.slow
def test_a_saved_dataset_keeps_the_names_of_its_splits():
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a"]})
    datasets.DatasetDict(train=rows, unsupervised=rows).save_to_disk("in")
    assert ours().keys() == {"train", "unsupervised"}


def test_tars_go_by_their_folder_their_name_or_the_card():
    names = {"train/part-00000-of-00001": "train", "test/train-0": "test", "data/hard-00000-of-00001": "hard"}
    names |= {
        "imagenet-val-0007": "validation",
        "00042": "train",
        "Evaluation/0": "test",
        "Test-00000-of-00001": "test",
    }
    assert {name: split_by_name(name) for name in names} == names
    write({f"{name}.tar": tar_of({f"{name}.txt": name}) for name in "ab"})
    write({"README.md": card({"config_name": "default", "data_files": listed(test="b.tar")})})
    texts("webdataset")
    assert (keys("train"), keys("test")) == (["a"], ["b"])
