"""Positions on an aligned face, as tensors. They are in eye distances from the eyes' midpoint."""

from torch import Tensor
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..imaging.head_mask import compute_head_distance_map
from .hair_color import compute_weighted_mean

Length = float | Tensor  # A tensor has one value for each channel of the result.


def get_face_coordinates(grid: Tensor, crop: CropSpec) -> Tensor:
    """Return `crop.face_coordinates` as a batch of one, at the size of `grid` and on its device."""
    return grid.new_tensor(crop.resize_to(grid.shape[-1]).face_coordinates)[None]


def compute_head_distances(grid: Tensor, crop: CropSpec) -> Tensor:
    """Return `compute_head_distance_map(crop)` at the size of `grid`, and on its device."""
    return grid.new_tensor(compute_head_distance_map(crop.resize_to(grid.shape[-1])))


def compute_ellipse_distances(
    coordinates: Tensor, x: Length, y: Length, width: Length, height: Length
) -> Tensor:
    """Return 0 at (`x`, `y`) and its mirror image, and 1 on ellipses with semi-axes `width` and `height`."""
    return (((coordinates[:, :1].abs() - x) / width) ** 2 + ((coordinates[:, 1:] - y) / height) ** 2).sqrt()


def sample_crops(maps: Tensor, crop: CropSpec, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
    """Return the values at `coordinates` of `maps`, which are framed as `crop`."""
    frame = crop.resize_to(2)
    origin = coordinates.new_tensor(frame.landmarks[:2].mean(0) - 1)
    grid = coordinates.permute(0, 2, 3, 1) * frame.eye_distance + origin
    return functional.grid_sample(maps.expand(grid.shape[0], -1, -1, -1), grid, mode, "border", False)


def measure_cheek_color(images: Tensor, crop: CropSpec) -> Tensor:
    """Return the mean color between the eyes and the mouth of `images`, which are framed as `crop`."""
    x, y = get_face_coordinates(images, crop)[0]
    return compute_weighted_mean(images, (x.abs() < 0.6) & (y > 0.2) & (y < 0.6))
