"""Video encoding for tests and benchmarks."""

import av


def write_video(path, images, frame_rate=30, codec="libx264", container_options=None, **codec_options):
    """Encode the RGB `images` in the container that the suffix of `path` names."""
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, frame_rate, options=codec_options)
        for image in images:
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
