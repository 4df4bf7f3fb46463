"""The splatfacto-ngsmarker method."""
