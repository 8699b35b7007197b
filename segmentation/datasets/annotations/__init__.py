"""Labels that are polygons or run lengths, read in place: COCO JSON, LabelMe JSON and YOLO text.

Each reader puts an image's `Drawing` in its sample, so that training never opens the file again.
"""
