"""Batched MTCNN face detection.

Stock MTCNN searches all scales from 20 px and refines every proposal. This detector searches for large faces
first, refines a fixed number of proposals per photo, and runs finer passes only on low-confidence photos.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ..imaging.crop_spec import Mipmap, Points
from .mtcnn_networks import ARCHITECTURES, MtcnnNetwork
from .mtcnn_orientation import ONET_SIZE, RNET_SIZE, Detection, correct_orientations

WINDOW_SIZE = 12  # P-Net's receptive field, in pixels.
STRIDE = 2
PYRAMID_STEP = 0.709
MIN_FACE_PIXELS = 20
# The minimum face probability that passes each network.
PNET_THRESHOLD = 0.6
RNET_THRESHOLD = 0.6
ONET_THRESHOLD = 0.7
MEDIUM_CONFIDENCE = 0.9
HIGH_CONFIDENCE = 0.98
MIN_CROWD_CONFIDENCE = 0.95
PIXELS_PER_PASS = 2**19


@dataclass(frozen=True)
class SearchPass:
    """The parameters of one run of the cascade."""

    min_face_fraction: float  # Of the square root of the photo's area.
    max_proposals: int  # The boxes per photo that R-Net receives.
    max_candidates: int  # The boxes per photo that O-Net receives.
    skip_confidence: float = MEDIUM_CONFIDENCE  # Photos that already have such a face skip this pass.
    confidence_penalty: float = 1  # Multiplies 1 - confidence, in the comparison with other passes.
    quarter_turns: int = 0


# P-Net and R-Net often miss a face that is larger than the photo, so this pass gives O-Net the full frame.
CLOSE_UP_PASS = SearchPass(1, max_proposals=0, max_candidates=1, confidence_penalty=40)
SEARCH_PASSES = (
    SearchPass(0.25, max_proposals=8, max_candidates=3),
    SearchPass(0.08, max_proposals=48, max_candidates=8, skip_confidence=HIGH_CONFIDENCE),
    *(
        SearchPass(0.25, 8, 3, HIGH_CONFIDENCE, confidence_penalty=8, quarter_turns=count)
        for count in (1, 3, 2)
    ),
    CLOSE_UP_PASS,
    SearchPass(0.02, max_proposals=192, max_candidates=24),
)
CROWD_PASS = SearchPass(0.02, max_proposals=768, max_candidates=100)


class FaceDetector:
    """The P-Net, R-Net and O-Net cascade on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pnet, self.rnet, self.onet = (MtcnnNetwork(name, device) for name in ARCHITECTURES)

    @torch.inference_mode()
    def detect_faces(self, photos: Sequence[Mipmap]) -> list[list[Detection]]:
        """Return the faces in each of `photos`, largest first. Small ones beside a large one are missed."""
        first_detections = self._run_pass(list(photos), SEARCH_PASSES[0])
        detections = list(first_detections)
        uncertainties = [1 - _get_max_confidence(faces) for faces in first_detections]
        for search in SEARCH_PASSES[1:]:
            # A fine pass can give a false positive in a rotated photo, so rotated passes ignore it.
            references = first_detections if search.quarter_turns else detections
            indices = [
                index
                for index, faces in enumerate(references)
                if _get_max_confidence(faces) < search.skip_confidence
            ]
            results = self._run_pass([photos[index] for index in indices], search)
            for index, faces in zip(indices, results, strict=True):
                uncertainty = (1 - _get_max_confidence(faces)) * search.confidence_penalty
                if uncertainty < uncertainties[index]:
                    detections[index] = faces
                    uncertainties[index] = uncertainty
        correct_orientations(self._classify_patches, photos, detections)
        return detections

    @torch.inference_mode()
    def detect_all_faces(self, photo: Mipmap) -> list[Detection]:
        """Return the result of `detect_faces` for `photo`, followed by the smaller faces that it skips."""
        faces = self.detect_faces([photo])[0]
        for other in self._run_pass([photo], CROWD_PASS)[0]:
            distances = (
                np.linalg.norm((other.landmarks - face.landmarks).mean(0)) / face.area**0.5 for face in faces
            )
            if other.confidence >= MIN_CROWD_CONFIDENCE and min(distances, default=1) > 0.5:
                faces.append(other)
        return faces

    def _run_pass(self, original_photos: list[Mipmap], search: SearchPass) -> list[list[Detection]]:
        if not original_photos:
            return []
        photos = [_rotate_photo(photo, search.quarter_turns) for photo in original_photos]
        boxes, scores = (
            _build_full_frame_boxes(photos)
            if search is CLOSE_UP_PASS
            else self._refine_proposals(photos, search)
        )
        offsets, points, scores = self._classify_boxes(
            self.onet, ONET_SIZE, photos, boxes, scores >= RNET_THRESHOLD
        )
        box_sizes = boxes[..., None, 2:] - boxes[..., None, :2]
        landmarks = boxes[..., None, :2] + points.reshape(len(photos), -1, 2, 5).swapaxes(2, 3) * box_sizes
        boxes = _apply_offsets(boxes, offsets)
        selected, scores = _suppress_non_maxima(
            boxes, scores, search.max_candidates, max_overlap=0.6, relative_to_smaller=True
        )
        return [
            _build_detections(photo, search.quarter_turns, *rest)
            for photo, *rest in zip(
                photos, landmarks[selected], _compute_areas(boxes[selected]), scores, strict=True
            )
        ]

    def _refine_proposals(self, photos: list[Mipmap], search: SearchPass) -> tuple[Points, Points]:
        boxes, scores = self._propose_boxes(photos, search)
        offsets, scores = self._classify_boxes(self.rnet, RNET_SIZE, photos, boxes, scores >= PNET_THRESHOLD)
        boxes = _expand_to_squares(_apply_offsets(boxes, offsets))
        selected, scores = _suppress_non_maxima(boxes, scores, search.max_candidates, max_overlap=0.5)
        return boxes[selected], scores

    def _propose_boxes(self, photos: list[Mipmap], search: SearchPass) -> tuple[Points, Points]:
        scales = np.empty(len(photos))
        indices_by_shape = defaultdict(list)
        for index, photo in enumerate(photos):
            min_face_size = max(
                search.min_face_fraction * math.sqrt(photo.width * photo.height), MIN_FACE_PIXELS
            )
            scales[index] = scale = WINDOW_SIZE / min_face_size
            # Rounding up puts photos of similar shape in one batch.
            shape = (
                max(WINDOW_SIZE, 4 * math.ceil(size * scale / 4 - 1e-6))
                for size in (photo.width, photo.height)
            )
            indices_by_shape[tuple(shape)].append(index)

        boxes = np.zeros((len(photos), search.max_proposals, 4), np.float32)
        scores = np.zeros((len(photos), search.max_proposals), np.float32)
        for (width, height), indices in indices_by_shape.items():
            for batch in np.array_split(
                indices, math.ceil(len(indices) / max(1, PIXELS_PER_PASS // (width * height)))
            ):
                images = [
                    photos[index].warp_affine(np.eye(2, 3) * scales[index], width, height) for index in batch
                ]
                windows, probabilities = self._scan_pyramid(
                    self._convert_to_tensor(images), 8 * search.max_proposals
                )
                selected, scores[batch] = _suppress_non_maxima(
                    windows, probabilities, search.max_proposals, max_overlap=0.6
                )
                boxes[batch] = windows[selected] / scales[batch, None, None]
        return boxes, scores

    def _scan_pyramid(self, images: torch.Tensor, max_count: int) -> tuple[Points, Points]:
        """Return P-Net's `max_count` best square boxes in each of `images`, and their probabilities."""
        height, width = images.shape[2:]
        min_scale = WINDOW_SIZE / min(height, width)  # At this scale, one window covers the shorter side.
        steps = math.ceil(math.log(min_scale, PYRAMID_STEP))
        boxes = []
        scores = []
        for scale in (*(PYRAMID_STEP**step for step in range(steps)), min_scale):
            shape = round(height * scale), round(width * scale)
            images = functional.interpolate(images, shape, mode="bilinear")
            offsets, probabilities = self.pnet(images)
            rows, columns = (torch.arange(size, device=self.device) * STRIDE for size in offsets.shape[2:])
            corners = torch.cartesian_prod(rows, columns).flip(1)
            windows = torch.cat([corners, corners + WINDOW_SIZE], 1) + WINDOW_SIZE * offsets.flatten(2).mT
            boxes.append(windows * windows.new_tensor([width / shape[1], height / shape[0]] * 2))
            scores.append(probabilities[:, 1].flatten(1))
        all_scores = torch.cat(scores, 1)
        top_scores, order = all_scores.topk(min(max_count, all_scores.shape[1]))
        top_boxes = torch.cat(boxes, 1).take_along_dim(order[..., None], 1)
        return _expand_to_squares(top_boxes.cpu().numpy()), top_scores.cpu().numpy()

    def _classify_boxes(
        self, network: MtcnnNetwork, size: int, photos: list[Mipmap], boxes: Points, is_selected: np.ndarray
    ) -> list[Points]:
        """Return the outputs of `network` for the selected `boxes`, and 0 elsewhere. Probability is last."""
        is_selected = is_selected & (boxes[..., 2] - boxes[..., 0] > 1)
        patches = []
        for index, (left, top, right, _) in zip(
            is_selected.nonzero()[0], boxes[is_selected].tolist(), strict=True
        ):
            scale = size / (right - left)
            matrix = np.array([[scale, 0, -left * scale], [0, scale, -top * scale]])
            patches.append(photos[index].warp_affine(matrix, size, size))
        stack = np.array(patches, np.uint8).reshape(-1, size, size, 3)
        # The networks cannot take an empty batch.
        inputs = self._convert_to_tensor(stack if patches else np.zeros((1, size, size, 3), np.uint8))
        results = []
        for parts in zip(*map(network, inputs.split(PIXELS_PER_PASS // (4 * size**2))), strict=True):
            output = torch.cat(parts).cpu().numpy()
            results.append(np.zeros((*is_selected.shape, output.shape[1]), np.float32))
            results[-1][is_selected] = output[: len(patches)]
        return [*results[:-1], results[-1][..., 1]]

    def _classify_patches(self, patches: list[np.ndarray]) -> list[np.ndarray]:
        network = self.rnet if len(patches[0]) == RNET_SIZE else self.onet
        return [output.cpu().numpy() for output in network(self._convert_to_tensor(patches))]

    def _convert_to_tensor(self, images: Sequence[np.ndarray] | np.ndarray) -> torch.Tensor:
        pixels = torch.from_numpy(np.asarray(images)).to(self.device).permute(0, 3, 1, 2)
        return pixels.float().sub_(127.5).div_(128)


def _build_full_frame_boxes(photos: list[Mipmap]) -> tuple[Points, Points]:
    sizes = np.array([[photo.width, photo.height] for photo in photos])[:, None]
    radii = sizes.min(2, keepdims=True) * np.array([0.45, 0.55, 0.65])[:, None]
    boxes = np.concatenate([sizes / 2 - radii, sizes / 2 + radii], 2)
    return boxes, np.ones(boxes.shape[:2])


def _get_max_confidence(faces: list[Detection]) -> float:
    return max((face.confidence for face in faces), default=0)


def _rotate_photo(photo: Mipmap, quarter_turns: int) -> Mipmap:
    return Mipmap(np.ascontiguousarray(np.rot90(photo.levels[0], quarter_turns))) if quarter_turns else photo


def _build_detections(
    photo: Mipmap, quarter_turns: int, landmarks: Points, areas: Points, scores: Points
) -> list[Detection]:
    width = photo.width
    height = photo.height
    for _ in range(quarter_turns):
        landmarks = np.stack([height - landmarks[..., 1], landmarks[..., 0]], -1)
        width, height = height, width
    threshold = MEDIUM_CONFIDENCE if scores.max() >= MEDIUM_CONFIDENCE else ONET_THRESHOLD
    faces = map(Detection, landmarks, areas.tolist(), scores.tolist())
    return sorted((face for face in faces if face.confidence >= threshold), key=lambda face: -face.area)


def _apply_offsets(boxes: Points, offsets: Points) -> Points:
    return boxes + offsets * np.tile(boxes[..., 2:] - boxes[..., :2], 2)


def _expand_to_squares(boxes: Points) -> Points:
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    radii = (boxes[..., 2:] - boxes[..., :2]).max(-1, keepdims=True) / 2
    return np.concatenate([centers - radii, centers + radii], -1)


def _compute_areas(boxes: Points) -> Points:
    return np.maximum(boxes[..., 2] - boxes[..., 0], 0) * np.maximum(boxes[..., 3] - boxes[..., 1], 0)


def _suppress_non_maxima(
    boxes: Points, scores: Points, max_count: int, max_overlap: float, relative_to_smaller: bool = False
) -> tuple[tuple[np.ndarray, np.ndarray], Points]:
    """Run greedy NMS in all photos at once. Returns an index of `max_count` boxes each, and their scores."""
    photos = np.arange(len(boxes))
    areas = _compute_areas(boxes)
    remaining_scores = scores.copy()
    selected = np.zeros((len(boxes), max_count), int)
    selected_scores = np.zeros((len(boxes), max_count), np.float32)
    for rank in range(max_count):
        selected[:, rank] = best = remaining_scores.argmax(1)
        selected_scores[:, rank] = remaining_scores[photos, best]
        if selected_scores[:, rank].max() < PNET_THRESHOLD:
            break
        box = boxes[photos, best, None]
        area = areas[photos, best, None]
        corners = np.maximum(boxes[..., :2], box[..., :2]), np.minimum(boxes[..., 2:], box[..., 2:])
        intersections = _compute_areas(np.concatenate(corners, -1))
        denominators = np.minimum(areas, area) if relative_to_smaller else areas + area - intersections
        remaining_scores[intersections >= max_overlap * denominators] = 0
    return (photos[:, None], selected), selected_scores
