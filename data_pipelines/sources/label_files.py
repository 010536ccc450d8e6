"""The files in a folder that may hold its images' labels."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path

from upath import UPath

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.formats import has_image_suffix
from winnow.data_pipelines.sources import sidecars, table_files
from winnow.data_pipelines.sources.base import Hints, named_split
from winnow.data_pipelines.sources.columns import NAME_THE_LABEL, Header
from winnow.data_pipelines.sources.folders import walk_folders
from winnow.data_pipelines.sources.locating import exact_path, spellings
from winnow.data_pipelines.sources.sheet import ID_NAMES, Sheet, plain_name
from winnow.data_pipelines.sources.table import Table

_OTHER_SUFFIXES = (
    ".xls",
    ".ods",
    ".xml",
    ".mat",
    ".npy",
    ".pkl",
    ".yaml",
    ".yml",
    ".lst",
    ".csv.zip",
    ".csv.gz",
)
_SUFFIXES = (*table_files.SUFFIXES, *sidecars.SUFFIXES, *_OTHER_SUFFIXES)
_ANY_TEXT = (".txt", ".json")  # such a file is rarely a table, so failing to be one says nothing
_LABEL_WORDS = re.compile(r"label|annot|truth|target|(?<![a-z])gt(?![a-z])")
_DESCRIPTIONS = re.compile(
    r".*(author|caption|credit|date|format|hash|height|licen[cs]e|md5|photographer|sha\d+|size|source|time|url|width).*"
)
_OTHER_KIND = "Winnow does not read that kind of file."
_MAX_TEXT_TABLES = 20  # in one folder. More are notes on single images
_SIDECARS_SAMPLED = 64
_MIN_SIDECAR_SHARE = 0.1
_ROWS_SAMPLED = 1000


def _has_plain_label(sheet: Sheet) -> bool:
    header = Header(sheet)
    others = header.others({header.path()})
    return bool(header.usual_labels(others) or header.class_columns(others))


class LabelFiles:
    """`tables` label the folder's images. `unread` has the files that seem meant to, and why they do not."""

    def __init__(self, root: Path, hints: Hints, has_classes: bool) -> None:
        self.tables: list[Table] = []
        self.unread: dict[Path, str] = {}
        self.broken: dict[Path, str] = {}  # those of them that cannot be parsed
        self.split_lists: list[Table] = []  # beside class folders: tables that may give splits, and no labels
        self.group_lists: list[Table] = []  # and those that give groups, and no labels
        self._root, self._hints, self._has_classes = root, hints, has_classes
        files, beside = self._survey()
        for file in files:
            self._try_table(file)
        for suffix in sidecars.SUFFIXES:
            if suffix in beside and not self.tables:
                self._try_sidecars(beside[suffix])
        self._note_xml(beside.get(".xml", []))

    def label_columns(self, sheet: Sheet) -> list[str | None]:
        """The columns that could be the label. None stands for a column for each class."""
        header = Header(sheet)
        others = header.others({header.path(), header.group(self._hints)})
        others = [at for at in others if not header.looks_like_splits(at)]
        if chosen := [
            at for at in others if plain_name(header.names[at]) == plain_name(self._hints.label or "")
        ]:
            return [header.names[chosen[0]]]
        if usual := header.usual_labels(others):
            return [header.names[at] for at in usual]
        if header.class_columns(others):
            return [None]

        def could_be(at: int) -> bool:
            name, counts = plain_name(header.names[at]), sheet.counts(at)
            if name in (*ID_NAMES, "key", "split", "set", "subset") or not counts:
                return False
            # To overrule class folders, a column must divide the images as labels do.
            divides = 1 < len(counts) <= sum(counts.values()) / 2 and not _DESCRIPTIONS.fullmatch(name)
            return divides if self._has_classes else not header.holds_ids(at)

        return [header.names[at] for at in filter(could_be, others)]

    def without_descriptions(self) -> list[Table]:
        """Beside a split's one clear table, another with many columns to choose from holds no labels."""
        is_clear = [len(self.label_columns(each.sheet)) <= 1 for each in self.tables]
        settled = {
            each.sheet.split for each in compress(self.tables, is_clear) if _has_plain_label(each.sheet)
        }
        kept = []
        for each, clear in zip(self.tables, is_clear, strict=True):
            if each.file and not clear and each.sheet.split in settled and not _has_plain_label(each.sheet):
                self.unread[each.file] = "It has no label column."
            else:
                kept.append(each)
        return kept

    def is_named_for_labels(self, file: Path) -> bool:
        return bool(_LABEL_WORDS.search(str(file.relative_to(self._root)).lower()) or named_split(file.name))

    def _survey(self) -> tuple[list[Path], dict[str, list[tuple[str, str]]]]:
        """The files that stand alone, and by suffix the pairs of an image and a file of the same name."""
        alone: list[Path] = []
        beside: dict[str, list[tuple[str, str]]] = defaultdict(list)
        count = 0
        for _, files in walk_folders(self._root):
            found = [file for file in files if file.lower().endswith(_SUFFIXES)]
            count += len(files) - len(found)
            images = (
                {name: file for file in files if has_image_suffix(file) for name in spellings(file)}
                if found
                else {}
            )
            own = []
            for file in found:
                stem, _, suffix = spellings(file)[0].rpartition(".")
                if stem in images and f".{suffix.lower()}" in (*sidecars.SUFFIXES, ".xml"):
                    beside[f".{suffix.lower()}"].append((images[stem], file))
                else:
                    own.append(Path(file))
            texts = [file for file in own if file.suffix.lower() in _ANY_TEXT]
            alone += [file for file in own if file.suffix.lower() not in _ANY_TEXT]
            alone += texts if len(texts) <= _MAX_TEXT_TABLES else texts[:1]
        return alone, {
            suffix: pairs for suffix, pairs in beside.items() if len(pairs) >= _MIN_SIDECAR_SHARE * count
        }

    def _try_table(self, file: Path) -> None:
        suffix = file.suffix.lower()
        if "submission" in file.name.lower():  # Kaggle's form for answers, filled with made-up ones
            return
        split = named_split(file.name) or named_split(str(file.parent.relative_to(self._root)))
        is_meant = self.is_named_for_labels(file)
        reason = _OTHER_KIND
        try:
            for sheet in table_files.read_sheets(UPath(file)) if suffix in table_files.SUFFIXES else ():
                header = Header(sheet)
                if self._has_classes and "key" in map(plain_name, header.names):
                    return  # Winnow's own output, or corrections for --labels
                if not self._names_images(header, bool(sheet.split or split)):
                    reason = str(header.error("no column names images in this folder", "Check the paths."))
                    continue
                is_meant = False
                table = Table(replace(sheet, split=sheet.split or split), file.parent, file)
                if self.label_columns(sheet) or (sheet.images and split != "test"):
                    self.tables.append(table)
                elif self._has_classes and header.group(self._hints) is not None:
                    self.group_lists.append(table)
                    self.split_lists.append(table)
                elif split != "test" and (split or not self._has_classes):
                    self.unread[file] = str(header.error("there is no label column", NAME_THE_LABEL))
                elif self._has_classes:
                    self.split_lists.append(table)
        except WinnowError as error:
            reason, is_meant = str(error), is_meant or suffix not in _ANY_TEXT
            self.broken[file] = reason
        if is_meant:
            self.unread[file] = reason

    def _names_images(self, header: Header, is_split: bool) -> bool:
        if header.sheet.images:
            return True
        if (path := header.path()) is None:
            return False
        cells = header.sheet.text(path).to_pylist()
        sample = [exact_path(cell, lambda _: False) for cell in cells[:: len(cells) // _ROWS_SAMPLED + 1]]
        names = {spellings(cell)[0].rpartition("/")[2] for cell in sample}
        # A list of classes has numbers that could be ids, but no name in it recurs.
        is_class_list = (
            not is_split
            and all(map(str.isdecimal, names))
            and all(len(header.sheet.counts(at)) == len(cells) for at in header.others({path}))
        )
        return not is_class_list and not names.isdisjoint(self._image_names)

    @cached_property
    def _image_names(self) -> set[str]:
        return {
            name
            for _, files in walk_folders(self._hints.images or self._root)
            for file in files
            if not file.lower().endswith(_SUFFIXES)
            for name in spellings(file.rpartition("/")[2])
        }

    def _note_xml(self, pairs: list[tuple[str, str]]) -> None:
        """Boxes are often kept beside the images of class folders, and then name the class."""
        for image, file in pairs[:: len(pairs) // _SIDECARS_SAMPLED + 1]:
            if not self._has_classes or os.fsencode(Path(image).parent.name) not in Path(file).read_bytes():
                self.unread[Path(file)] = _OTHER_KIND
                return

    def _try_sidecars(self, pairs: list[tuple[str, str]]) -> None:
        try:
            sample = sidecars.read(self._root, pairs[:: len(pairs) // _SIDECARS_SAMPLED + 1])
            if self.label_columns(sample):
                self.tables.append(Table(sidecars.read(self._root, pairs), self._root))
        except WinnowError as error:
            if not self._has_classes:
                self.unread[Path(pairs[0][1])] = str(error)
