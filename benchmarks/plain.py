"""Conventional training loops, as baselines for raypipe: float32, one process, images in memory."""

import copy
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.images.io import convert_channels, read_image
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import IGNORE_INDEX

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CROP_SIZE = 256


class InMemoryDataset:
    """A dataset of 8-bit images, decoded before timing starts. `reference` supplies the label schema and channels."""

    def __init__(self, directory, reference=None, include_unlabeled=False):
        scan_result = scan_and_validate_dataset(
            DatasetUris.from_paths(directory), DataConfig(), reference and reference.schema
        )
        self.schema = scan_result.schema
        self.channel_count = (reference or scan_result).channel_count
        self.images = [self._read_tensor(sample.pair.image.uri) for sample in scan_result.labeled]
        self.targets = [
            torch.from_numpy(scan_result.schema.to_class_indices(read_mask(sample.mask_source)))
            for sample in scan_result.labeled
        ]
        self.unlabeled_images = (
            [self._read_tensor(file.uri) for file in scan_result.unlabeled] if include_unlabeled else []
        )
        self.rng = np.random.default_rng(0)

    def sample_labeled_crops(self, crop_count):
        indices = self.rng.integers(len(self.images), size=crop_count)
        images, targets = zip(
            *(self._sample_crop(self.images[index], self.targets[index]) for index in indices), strict=True
        )
        return normalize_images(torch.stack(images)), torch.stack(targets).to(DEVICE).long()

    def sample_unlabeled_crops(self, crop_count):
        source_images = self.unlabeled_images or self.images
        return normalize_images(
            torch.stack(
                [
                    self._sample_crop(source_images[index])[0]
                    for index in self.rng.integers(len(source_images), size=crop_count)
                ]
            )
        )

    def _read_tensor(self, uri):
        return torch.tensor(convert_channels(read_image(uri).pixels, self.channel_count, uri)).permute(2, 0, 1)

    def _sample_crop(self, *tensors):
        top, left = (self.rng.integers(max(1, length - CROP_SIZE)) for length in tensors[0].shape[1:])
        rotation_count = self.rng.integers(4)
        is_transposed = self.rng.integers(2)
        crops = [tensor[..., top : top + CROP_SIZE, left : left + CROP_SIZE] for tensor in tensors]
        crops = [F.pad(crop, (0, CROP_SIZE - crop.shape[-1], 0, CROP_SIZE - crop.shape[-2])) for crop in crops]
        return [(crop.mT if is_transposed else crop).rot90(rotation_count, (-2, -1)) for crop in crops]


def normalize_images(images):
    return images.to(DEVICE).float() / 64 - 2


def compute_dice_loss(logits, target):
    probability = logits.softmax(1)
    one_hot_target = torch.stack([target == index for index in range(logits.shape[1])], 1)
    return (
        1
        - (
            (2 * (probability * one_hot_target).sum((0, 2, 3)) + 1)
            / ((probability + one_hot_target).sum((0, 2, 3)) + 1)
        ).mean()
    )


class BaselineUNet(nn.Module):
    def __init__(self, image_channels, class_count):
        super().__init__()

        def build_conv_block(input_channels, output_channels):
            convolutions = [
                nn.Conv2d(in_channels, output_channels, 3, padding=1, bias=False)
                for in_channels in (input_channels, output_channels)
            ]
            return nn.Sequential(
                *(module for conv in convolutions for module in (conv, nn.BatchNorm2d(output_channels), nn.ReLU(True)))
            )

        self.encoder = nn.ModuleList(
            [
                build_conv_block(image_channels, 32),
                *(build_conv_block(channels, 2 * channels) for channels in (32, 64, 128, 256)),
            ]
        )
        self.decoder = nn.ModuleList(build_conv_block(3 * channels, channels) for channels in (256, 128, 64, 32))
        self.head = nn.Conv2d(32, class_count, 1)

    def forward(self, features, depth=0):
        features = self.encoder[depth](features)
        if depth < 4:
            upsampled_features = F.interpolate(
                self(F.max_pool2d(features, 3, 2, 1), depth + 1), features.shape[2:], mode="bilinear"
            )
            features = self.decoder[3 - depth](torch.cat([upsampled_features, features], 1))
        return features if depth else self.head(features)


def time_rucs_step(dataset, step_count):
    """Return the mean seconds of a RUCS step on two labelled and two unlabelled crops, after one warm-up step."""
    student = BaselineUNet(dataset.channel_count, len(dataset.schema.classes)).to(DEVICE)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    step_end_times = []
    for _ in range(step_count + 1):
        labeled, target = dataset.sample_labeled_crops(2)
        images = torch.cat([labeled, dataset.sample_unlabeled_crops(2)])
        noisy_images = images + torch.randn_like(images).clamp(-2, 2) / 10
        views = torch.stack(
            [
                teacher(noisy_images.rot90(rotation_count, (2, 3))).softmax(1).rot90(-rotation_count, (2, 3))
                for rotation_count in range(4)
            ]
        )
        teacher_probabilities = views.mean(0)
        weight = torch.exp(-10 * torch.xlogy(views, views / teacher_probabilities).sum(2).mean(0))
        logits = student(images)
        cross_entropy = F.cross_entropy(logits[:2], target, ignore_index=IGNORE_INDEX, reduction="none")
        loss = ((cross_entropy + compute_dice_loss(logits[:2], target)) / 2 * (1 + weight[:2])).mean()
        loss = loss + ((logits[2:].softmax(1) - teacher_probabilities[2:]).square() * weight[2:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for teacher_parameter, student_parameter in zip(teacher.parameters(), student.parameters(), strict=True):
            teacher_parameter.mul_(0.99).add_(student_parameter.detach(), alpha=0.01)
        loss.item()
        step_end_times.append(time.perf_counter())
    return (step_end_times[-1] - step_end_times[0]) / step_count


def train_smp_unet(dataset, minutes, seed):
    """Train a supervised U-Net with a pretrained ResNet-18. Return a function from an image tensor to class indices."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(seed)
    dataset.rng = np.random.default_rng(seed)
    network = smp.Unet("tu-resnet18", in_channels=dataset.channel_count, classes=len(dataset.schema.classes)).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters())
    start_time = time.perf_counter()
    while (elapsed_fraction := (time.perf_counter() - start_time) / 60 / minutes) < 1:
        images, target = dataset.sample_labeled_crops(8)
        contrast, brightness = torch.empty(2, 8, 1, 1, 1, device=DEVICE).uniform_(-0.3, 0.3)
        logits = network(images + contrast * images + brightness)
        optimizer.param_groups[0]["lr"] = 1e-3 * np.cos(np.pi / 2 * elapsed_fraction) ** 2
        optimizer.zero_grad()
        (F.cross_entropy(logits, target, ignore_index=IGNORE_INDEX) + compute_dice_loss(logits, target)).backward()
        optimizer.step()
    network.eval()

    @torch.inference_mode()
    def predict(image):
        _, rows, columns = image.shape
        padded = F.pad(normalize_images(image)[None], (0, -columns % 32, 0, -rows % 32), mode="replicate")
        return network(padded)[0, :, :rows, :columns].argmax(0).byte().cpu().numpy()

    return predict
