"""SegNet's Upsample as a custom operator: scatters each value to the index that max pooling selected."""

import numpy as np

from zooquant.plugins import add_custom_op, converter, integer_kernel, operator


@operator("unpooling", shape=lambda x, mask, unpool_h, unpool_w: (*x[:2], unpool_h, unpool_w))
def unpool(x, mask, unpool_h, unpool_w):
    planes = np.zeros((*x.shape[:2], unpool_h * unpool_w), x.dtype)
    np.put_along_axis(planes, mask.reshape(*x.shape[:2], -1), x.reshape(*x.shape[:2], -1), axis=2)
    return planes.reshape(*x.shape[:2], unpool_h, unpool_w)


@integer_kernel("unpooling")
def unpool_integers(context, x, mask, **size):
    steps = np.rint(context.inputs[0].dequantize(x) / context.output.scale)  # after `backward`, the scales are equal
    return unpool(steps.astype(np.int32), mask, **size) + context.output.zero_point


@converter("caffe", "Upsample")
def convert_upsample(builder, x, mask, scale=2, upsample_h=None, upsample_w=None):
    height, width = x.shape[2:]
    return add_custom_op(
        builder,
        x,
        mask,
        operation_name="unpooling",
        param={"unpool_h": upsample_h or height * int(scale), "unpool_w": upsample_w or width * int(scale)},
        tpu=True,
        do_quant=True,
        threshold_overwrite="backward",
    )
