"""Small models of the families that have no pretrained member at hand. Each function gives a model and its inputs."""

import torch
import torch.nn.functional as F
from torch import nn, randint, randn


def cnn_1d():
    """A dilated, gated stack, as in WaveNet, between a strided and a transposed convolution."""
    layers = [nn.Conv1d(2, 12, 7, stride=3, padding=3), nn.BatchNorm1d(12), nn.PReLU(12)]
    for dilation in (1, 4):
        layers += [nn.ConstantPad1d((2 * dilation, 0), 0.0), nn.Conv1d(12, 24, 3, dilation=dilation), nn.GLU(1)]
    layers += [nn.MaxPool1d(2), nn.ConvTranspose1d(12, 5, 4, stride=2), nn.AdaptiveAvgPool1d(3)]
    return nn.Sequential(*layers), (randn(3, 2, 200),)


def cnn_3d():
    model = nn.Sequential(
        *(nn.Conv3d(2, 10, 3, padding=1), nn.InstanceNorm3d(10, affine=True), nn.LeakyReLU(), nn.MaxPool3d((1, 2, 2))),
        *(nn.Conv3d(10, 20, (3, 1, 3), stride=(2, 1, 1), groups=2), nn.BatchNorm3d(20), nn.ELU()),
        *(nn.ConvTranspose3d(20, 6, 2, stride=2), nn.AvgPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")),
    )
    return model, (randn(2, 2, 7, 12, 14),)


def transposed_cnn():
    """DCGAN's generator, with a sub-pixel layer at its end."""
    model = nn.Sequential(
        *(nn.ConvTranspose2d(20, 48, 4, bias=False), nn.BatchNorm2d(48), nn.ReLU()),
        *(nn.ConvTranspose2d(48, 24, 4, 2, 1), nn.GroupNorm(4, 24), nn.SiLU()),
        *(nn.ConvTranspose2d(24, 12, 3, 2, 1, output_padding=1, groups=3), nn.PixelShuffle(2), nn.Tanh()),
    )
    return model, (randn(4, 20, 1, 1),)


class AtrousPyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2, padding_mode="reflect"), nn.Hardswish())
        self.branches = nn.ModuleList(
            nn.Conv2d(16, 16, 3, padding=rate, dilation=rate, groups=groups) for rate, groups in ((2, 1), (5, 16))
        )
        self.head = nn.Conv2d(48, 7, 1)

    def forward(self, image):
        x = self.stem(image)
        pooled = F.adaptive_avg_pool2d(x, 1).expand_as(x)
        scores = self.head(torch.cat([pooled, *(branch(x).relu() for branch in self.branches)], 1))
        return F.interpolate(scores, image.shape[2:], mode="bilinear", align_corners=True).log_softmax(1)


def dilated_cnn():
    return AtrousPyramid(), (randn(2, 3, 33, 41),)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(ins, outs):
            return nn.Sequential(nn.Conv2d(ins, outs, 3, padding=1), nn.GroupNorm(2, outs), nn.GELU())

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.middle = block(32, 32)
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(32, 32, 2, 2), nn.Upsample(scale_factor=2), nn.UpsamplingBilinear2d(scale_factor=2)]
        )
        self.up = nn.ModuleList([block(64, 16), block(32, 8), block(16, 2)])

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return x


def u_net():
    return UNet(), (randn(2, 3, 32, 40),)


class Tagger(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.words, self.recurrent, self.head = nn.Embedding(90, 24, padding_idx=0), recurrent, nn.Linear(40, 9)

    def forward(self, ids):
        outputs, state = self.recurrent(self.words(ids))
        return self.head(outputs), state


def lstm():
    return Tagger(nn.LSTM(24, 20, bidirectional=True, batch_first=True)), (randint(90, (5, 60)),)


def gru():
    return Tagger(nn.GRU(24, 40, num_layers=2)), (randint(90, (60, 5)),)


class Recommender(nn.Module):
    """DLRM: bags of each mode, and the dot products of all their pairs."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(300, 16, mode=mode) for mode in ("sum", "mean", "max"))
        self.bottom, self.top = nn.Linear(13, 16), nn.Linear(6, 1)

    def forward(self, dense, ids, offsets, weights):
        summed, averaged, largest = self.bags
        features = [self.bottom(dense), summed(ids, offsets, weights), averaged(ids, offsets), largest(ids.view(8, -1))]
        stacked = torch.stack(features, 1)
        rows, columns = torch.triu_indices(4, 4, 1)
        return self.top((stacked @ stacked.mT)[:, rows, columns]).sigmoid()


def embedding_bags():
    offsets = torch.tensor([0, 3, 3, 10, 11, 25, 30, 38])
    return Recommender(), (randn(8, 13), randint(300, (40,)), offsets, torch.rand(40))


class GraphNetwork(nn.Module):
    """A graph convolution, attention over each node's edges, and a mean over each graph's nodes."""

    def __init__(self):
        super().__init__()
        self.convolve, self.project, self.score = nn.Linear(10, 24), nn.Linear(24, 24), nn.Linear(48, 1, bias=False)

    def forward(self, x, edges, graph_of_node):
        source, target = edges
        degree = x.new_ones(len(x)).scatter_add(0, target, x.new_ones(len(target)))
        x = self.convolve(x)
        x = x.index_add(0, target, x[source] * (degree[source] * degree[target]).rsqrt()[:, None]).relu()

        x = self.project(x)
        scores = F.leaky_relu(self.score(torch.cat([x.index_select(0, source), x[target]], 1)))
        top = x.new_zeros(len(x), 1).scatter_reduce(0, target[:, None], scores, "amax", include_self=False)
        weights = (scores - top.gather(0, target[:, None])).exp()
        weights = weights / torch.zeros_like(top).index_put((target,), weights, accumulate=True)[target]
        x = torch.zeros_like(x).scatter_add_(0, target[:, None].expand(-1, 24), weights * x[source])
        return x.new_zeros(4, 24).scatter_reduce(0, graph_of_node[:, None].expand_as(x), x, "mean", include_self=False)


def graph_network():
    return GraphNetwork(), (randn(70, 10), randint(70, (2, 300)), randint(4, (70,)).sort().values)


BUILT = {
    build.__name__.replace("_", "-"): build
    for build in (cnn_1d, cnn_3d, transposed_cnn, dilated_cnn, u_net, lstm, gru, embedding_bags, graph_network)
}
