"""Stands in for torchvision, of which ultralytics' detection needs one function that it also has itself."""


class ops:
    @staticmethod
    def nms(boxes, scores, threshold):
        from ultralytics.utils.nms import TorchNMS

        return TorchNMS.nms(boxes, scores, threshold)
