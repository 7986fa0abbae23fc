extends: ethos-u55
description: Arm Ethos-U85, with the arithmetic of LiteRT's reference kernels
backend: ethos_u
accelerator: ethos-u85-256
