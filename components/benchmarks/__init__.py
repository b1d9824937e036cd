"""The measurements behind `faceage bench`. No stage depends on this package."""
