"""Rendering of self-contained HTML pages from Jinja templates, with all values escaped."""

import base64
import io

import jinja2
import numpy as np
from jaxtyping import UInt8
from PIL import Image


def encode_data_uri(image: UInt8[np.ndarray, "height width channels"]) -> str:
    """Encode `image` as a PNG data URI, for the `src` attribute of an `<img>`."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_page(template_name: str, **context: object) -> str:
    """Render a template of the package with `context`. Templates embed images with the `data_uri` filter."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nerfstudio_protect"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["data_uri"] = encode_data_uri
    return environment.get_template(template_name).render(**context)
