"""Writes a toy detector of bright squares, with the outputs of an end-to-end YOLO: python make_detector.py FILE"""

import sys

import numpy as np
import onnx

SIDE, CELL = 32, 8
GRAPH = f"""
<ir_version: 9, opset_import: ["": 17, "TRT": 1]>
detector (float[1,3,{SIDE},{SIDE}] images)
    => (int32[1,1] num_dets, float[1,4,4] boxes, float[1,4] scores, int32[1,4] labels)
    <int64[3] rows = {{1, -1, 1}}>
{{
    brightness = Conv<strides=[{CELL},{CELL}]>(images, mean)
    confidence = Reshape(brightness, rows)
    num_dets, boxes, scores, labels = TRT.EfficientNMS_TRT<
        score_threshold=0.5, iou_threshold=0.5, max_output_boxes=4,
        background_class=-1, score_activation=0, box_coding=0
    >(cells, confidence)
}}"""

corners = range(0, SIDE, CELL)
weights = {
    "mean": np.full((1, 3, CELL, CELL), 1 / (3 * CELL * CELL), np.float32),
    "cells": np.array([[[x, y, x + CELL, y + CELL] for y in corners for x in corners]], np.float32),
}
model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
onnx.save(model, sys.argv[1])
