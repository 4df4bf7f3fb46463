"""The inputs of verification: scenes, images and videos, from a path, an archive member or a binary file object.

Pillow, PyAV, OpenCV and numba are imported on first use, so that the native search of a scene does not load them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO, cast

from nerfstudio_protect.splats.formats.contents import Item, ItemKind

if TYPE_CHECKING:
    from nerfstudio_protect.utils.images import RGBImage
    from nerfstudio_protect.watermark.radiance.detection import Detection, Original


class Suspect(ABC):
    """A decoded scene, image or video. The constructors raise UnreadableFileError for a corrupt `item`."""

    kind: str
    """`scene`, `image` or `video`."""

    def __init__(self, item: Item) -> None:
        self._item = item
        self.name = item.name
        """The path as given. For an archive member, the archive's path followed by the member's."""

    @property
    def base_name(self) -> str:
        """The last component of `name`, which can be shown to a third party."""
        return PurePath(self.name).name

    @cached_property
    def sha256(self) -> str:
        """Hexadecimal SHA-256 digest of the stored bytes."""
        return self._item.compute_sha256()

    @abstractmethod
    def register(self, originals: Sequence[Original]) -> list[Detection]:
        """Register this suspect to `originals`, and return a detection for each retrieved candidate."""


class SceneSuspect(Suspect):
    """Gaussians, which can contain the native layer and the radiance layer."""

    kind = "scene"

    def __init__(self, item: Item) -> None:
        super().__init__(item)
        self.splats = item.read_splats()

    def register(self, originals: Sequence[Original]) -> list[Detection]:
        from nerfstudio_protect.watermark.radiance.detection import detect_in_scene

        return detect_in_scene(self.splats, originals)


class RasterSuspect(Suspect):
    """Pixels, which can contain the radiance layer and the render mark."""

    images: Sequence[RGBImage]
    """The image, or evenly spaced frames of the video."""

    def get_middle_image(self) -> RGBImage:
        """Return the image, or the middle frame of the video."""
        return self.images[len(self.images) // 2]

    def register(self, originals: Sequence[Original]) -> list[Detection]:
        from nerfstudio_protect.watermark.radiance.detection import detect_in_images

        return detect_in_images(self.images, originals)


class ImageSuspect(RasterSuspect):
    """One image."""

    kind = "image"

    def __init__(self, item: Item) -> None:
        from nerfstudio_protect.utils.images import read_image

        super().__init__(item)
        with item.open() as file:
            self.images = [read_image(cast(BinaryIO, file), item.name)]


class VideoSuspect(RasterSuspect):
    """A sample of the frames of a video, with their times in seconds."""

    kind = "video"

    def __init__(self, item: Item) -> None:
        from nerfstudio_protect.utils.video import read_video

        super().__init__(item)
        with item.open() as file:
            sample = read_video(cast(BinaryIO, file), item.name)
        self.images, self.frame_times = sample.frames, sample.timestamps


def read_suspect(item: Item) -> Suspect | None:
    """Decode an item of `iter_items`.

    Args:
        item: A file or an archive member.

    Returns:
        The suspect of the item's kind. None for other files, and for an image that is too small to contain a mark.

    Raises:
        UnreadableFileError: The item is corrupt, of an unsupported format, or exceeds a limit.
    """
    match item.kind:
        case ItemKind.SCENE | ItemKind.UNREADABLE:
            return SceneSuspect(item)
        case ItemKind.VIDEO:
            return VideoSuspect(item)
        case ItemKind.IMAGE:
            from nerfstudio_protect.utils.images import ImageTooSmallError

            with suppress(ImageTooSmallError):
                return ImageSuspect(item)
    return None
