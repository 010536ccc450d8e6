"""Look-alikes that are not copies, such as one product in several colours."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image, ImageDraw, ImageEnhance
from xxhash import xxh3_64_hexdigest

from tests.test_audit import clusters
from tests.tiny import ONE_RANK
from winnow.trainer.audit.copies import copy_groups
from winnow.trainer.audit.label_audit import Samples, audit_features
from winnow.trainer.audit.thumbnails import thumbnails_of
from winnow.trainer.audit.verdicts import judge
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.kept_features import features_of_run

RED, GREEN, BLUE = (200, 40, 40), (40, 160, 60), (50, 80, 210)
BLACK, GREY, WHITE = (30, 30, 30), (128, 128, 128), (240, 240, 240)


def garment(design, colour):
    rng, mask = np.random.default_rng(design), Image.new("L", (96, 96))
    corners = np.array([(20, 14), (76, 14), (86, 48), (70, 84), (26, 84), (10, 48)])
    ImageDraw.Draw(mask).polygon((corners + rng.integers(-9, 10, (6, 2))).flatten().tolist(), fill=255)
    folds = np.asarray(Image.fromarray(rng.integers(150, 256, (9, 9), dtype=np.uint8)).resize((96, 96)))
    cloth = Image.fromarray((folds[..., None] / 255 * colour).astype(np.uint8))
    return Image.composite(cloth, Image.new("RGB", (96, 96), "white"), mask)


def test_colour_variants_are_not_copies_but_their_own_copies_are():
    def with_copies(image):
        darker = ImageEnhance.Color(ImageEnhance.Brightness(image).enhance(0.8)).enhance(0.8)
        return [image, darker]

    colours = (RED, GREEN, BLUE, BLACK, GREY, WHITE)
    images = [each for n in range(12) for colour in colours for each in with_copies(garment(n, colour))]
    images += [garment(12, RED), garment(12, RED).convert("L").convert("RGB")]
    thumbnails = thumbnails_of(torch.tensor(np.stack(images)).permute(0, 3, 1, 2)).numpy()
    rows = np.arange(len(images))
    features = clusters(rows // 12, 0) + 0.1 * clusters(rows // 2, 0)
    groups = copy_groups(features, torch.tensor(rows), ONE_RANK, thumbnails)
    assert groups.tolist() == (rows // 2).tolist()


@pytest.mark.parametrize("with_variants", [10, 60])
def test_variants_that_pass_for_copies_keep_their_labels_and_real_copies_do_not(with_variants):
    designs = np.r_[np.arange(60), np.repeat(np.arange(with_variants), 2), [3, 58, 59]]
    truth = np.r_[np.arange(60) % 3, (designs[60:-3] + np.tile([1, 2], with_variants)) % 3, [0, 1, 2]]
    labels = np.r_[truth[:-3], [3, 3, 3]]
    designs, truth, labels = np.r_[designs, 60:90], np.r_[truth, [3] * 30], np.r_[labels, [3] * 30]
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 128))[designs] + 0.7 * rng.normal(size=(4, 128))[truth]
    samples = Samples(torch.tensor(labels), torch.zeros(len(labels)).long(), torch.tensor(designs))
    audit = audit_features(features, samples, 4, ONE_RANK)
    assert audit.can_judge and judge(audit.posterior, labels).suggested.tolist() == truth.tolist()


def test_kept_features_with_grey_thumbnails_are_not_read(tmp_path):
    run, digests = RunFolder(tmp_path), np.arange(2, dtype=np.uint64)
    part = {"features": np.ones((2, 4), np.float16), "thumbnails": np.ones((2, 32, 32), np.uint8)}
    content = safetensors.numpy.save(part | {"digests": digests})
    run.kept_features.mkdir()
    (run.kept_features / f"{'0' * 16}-{xxh3_64_hexdigest(content)}.safetensors").write_bytes(content)
    assert not features_of_run(run, digests).present.any()
