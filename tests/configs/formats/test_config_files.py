import json
import os

import pytest
import yaml

from thinreduce.configs.checks import as_bool, require_known_keys
from thinreduce.configs.formats import config_files as files
from thinreduce.configs.formats.config_files import find_blocks, read_document, write_document

DOCUMENT = {"name": "café", "rate": 1e-05, "text": "1e-05", "sizes": [1, 2], "block": {"on": True, "none": None}}


def saved(tmp_path, content, name="config.yaml"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_what_is_written_reads_back_however_an_editor_saves_it(tmp_path, name, encoding, newline):
    write_document(tmp_path / name, DOCUMENT, "two\nlines")
    text = (tmp_path / name).read_text("utf-8").replace("\n", newline)
    assert read_document(saved(tmp_path, text.encode(encoding), name)) == DOCUMENT


@pytest.mark.parametrize("name", ["config.json", "config"])
def test_json_may_have_tabs_long_lists_and_brackets_in_strings(tmp_path, name):
    document = {"ids": list(range(files.MAX_VALUES)), 'a":{': "[" * 100, "b": [{"k": 1}, {"k": 2}], "k": 1e-5}
    assert read_document(saved(tmp_path, json.dumps(document, indent="\t"), name)) == document


def test_anchors_merge_keys_flow_style_and_exponents(tmp_path):
    text = "{a: &a {x: 1, y: 2}, b: &b {<<: *a, y: 1e-5}, c: {<<: [*b, *a], x: 3}, d: *a}"
    expected = {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 1e-5}, "c": {"x": 3, "y": 1e-5}, "d": {"x": 1, "y": 2}}
    document = read_document(saved(tmp_path, text))
    assert document == expected
    write_document(tmp_path / "out.yaml", document)
    assert "&" not in (tmp_path / "out.yaml").read_text()
    assert yaml.safe_load((tmp_path / "out.yaml").read_text()) == expected


def chain(link, length):
    return "k0: &k0 {x: 1}\n" + "".join(f"k{i + 1}: &k{i + 1} {link.replace('@', f'*k{i}')}\n" for i in range(length))


REFUSED = {
    "duplicate.yaml": ("a:\n  - k: 1\n    j: 2\n    'k': 3\n", "line 4: duplicate key 'k', first given on line 2"),
    "duplicate.json": ('{"a": {"k": 1,\n"b": {"k": 1},\n"\\u006b": 2}}', "line 3: duplicate key 'k', first .* line 1"),
    "aliases.yaml": (chain("[@, @, @, @]", 30), "limit of 200,000 values"),
    "merges.yaml": (chain("{<<: [@, @, @, @]}", 30), "limit of 200,000 values"),
    "deep_aliases.yaml": (chain("[@]", 100), "limit of 64 levels"),
    "loop.yaml": ("a: &a [*a]", r"alias \*a"),
    "deep.yaml": ("a: " + "[" * 100_000, "limit of 64 levels"),
    "deep.json": ("[" * 100_000, "limit of 64 levels"),
    "digits.yaml": ("a: 1" + ":1" * 100_000, "limit of 1000 digits"),
    "date.yaml": ("a: 1\nb: 2024-13-45", "line 2: '2024-13-45' is not a valid timestamp"),
    "tag.yaml": ("a: !!bool maybe", "'maybe' is not a valid bool"),
    "list_key.yaml": ("[a]: 1", "a key must be a name"),
    "tab.yaml": ("a:\n\tb: 1", "Line 2 has a tab"),
    "pasted.yaml": ("a:\n  b:\xa01\n  c: 2", "Line 2 has a tab or a no-break space"),
    "two.yaml": ("a: 1\n---\na: 2", "line 2: .*single document"),
    "comment.json": ('{\n// no\n"a": 1}', "line 2: not valid JSON .* at '// no'"),
    "empty.json": ("\n", "empty"),
    "comments.yaml": ("# nothing\n", "no settings"),
    "list.yaml": ("- 1", "keys and values"),
    "binary.yaml": (b"\x89PNG\x01\x02", "not a text file"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_document(saved(tmp_path, content, name))


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_the_nesting_limit_is_exact(tmp_path, name):
    def nested(levels):
        return saved(tmp_path, "# YAML\n" * name.endswith("yaml") + '{"a": ' * levels + "1" + "}" * levels, name)

    assert "a" in read_document(nested(files.MAX_DEPTH))
    with pytest.raises(ValueError, match="limit of 64 levels"):
        read_document(nested(files.MAX_DEPTH + 1))


def test_large_and_missing_files(tmp_path):
    os.truncate(path := saved(tmp_path, "a: 1"), files.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"config\.yaml: larger than the limit of 16 MiB"):
        read_document(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        read_document(tmp_path / "absent")


def test_reading_never_runs_code(tmp_path):
    with pytest.raises(ValueError, match="python/object"):
        read_document(saved(tmp_path, f"a: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']"))
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    path = saved(tmp_path, "a: 1")
    with pytest.raises(TypeError, match="YAML cannot hold"):
        write_document(path, {"a": object()})
    monkeypatch.setattr(type(path), "replace", full_disk)
    with pytest.raises(OSError, match=r"No space.*config\.yaml"):
        write_document(path, {"a": 2})
    assert list(tmp_path.iterdir()) == [path] and read_document(path) == {"a": 1}


def test_writing_keeps_a_link_and_the_permissions(tmp_path):
    (path := saved(tmp_path, "a: 1")).chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(path)
    write_document(link, {"a": 2}, "why")
    assert path.read_text() == "# why\na: 2\n" and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_the_helpers():
    assert as_bool("f", 1) is True and as_bool("f", 0) is False
    for wrong in (2, "false", 1.0, None, (False,)):
        with pytest.raises((TypeError, ValueError), match="f must be true, false, 0 or 1"):
            as_bool("f", wrong)
    with pytest.raises(ValueError, match=r"'TP_Sise'\. Did you mean 'tp_size'"):
        require_known_keys(["pp_size", "TP_Sise"], ["pp_size", "tp_size"])
    document = {"a": [0, {"m": {"m": {}}}], "b": {"m": 3}}
    assert find_blocks(document, lambda key, _: key == "m") == {("a", 1, "m"): {"m": {}}}
