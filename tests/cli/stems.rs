//! A network's quantization, first convolution and max pooling as one CUDA kernel.

use qfuse::graph::{Builder, Graph};
use qfuse::op::{Pooling, Unary, Window};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Bounds, DType, Device, DeviceKind, Quant, Result, Tensor, TensorDesc};

struct Stem {
    image: [usize; 4],
    dtype: DType,
    zero_points: [i32; 2],
    outputs: usize,
    conv: Window,
    activation: Unary,
    /// With whether a last window may be cut off.
    pool: Option<(Window, bool)>,
}

const fn window(kernel: usize, stride: usize, padding: usize) -> Window {
    Window {
        stride: [stride; 2],
        pad_before: [padding; 2],
        pad_after: [padding; 2],
        ..Window::new([kernel; 2])
    }
}

const RESNET: Stem = Stem {
    image: [2, 3, 224, 224],
    dtype: DType::S8,
    zero_points: [-14, -128],
    outputs: 64,
    conv: window(7, 2, 3),
    activation: Unary::LeakyRelu { slope: 0.3 },
    pool: Some((window(3, 2, 1), false)),
};

const LOPSIDED: Window =
    Window { kernel: [2, 5], stride: [1, 3], dilation: [3, 2], pad_before: [4, 1], pad_after: [0, 6] };

const STEMS: [Stem; 9] = [
    RESNET,
    Stem { image: [3, 3, 61, 47], zero_points: [37, 11], ..RESNET },
    Stem { image: [1, 3, 5, 1], dtype: DType::U8, zero_points: [114, 0], ..RESNET },
    Stem { image: [2, 3, 46, 58], conv: window(3, 2, 0), pool: Some((window(3, 2, 0), true)), ..RESNET },
    Stem { image: [2, 3, 67, 67], outputs: 96, conv: window(11, 4, 2), ..RESNET },
    Stem {
        image: [5, 1, 28, 28],
        outputs: 6,
        conv: window(5, 1, 2),
        pool: Some((window(2, 2, 0), false)),
        ..RESNET
    },
    Stem { image: [2, 3, 224, 224], outputs: 32, conv: window(3, 2, 1), pool: None, ..RESNET },
    Stem { image: [2, 4, 33, 35], outputs: 41, conv: LOPSIDED, pool: None, zero_points: [0, 5], ..RESNET },
    Stem { image: [1, 2, 40, 48], outputs: 200, conv: window(4, 4, 0), pool: None, ..RESNET },
];

fn uniform(dtype: DType, dims: &[usize], limit: f64) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(1);
    Tensor::from_values(
        TensorDesc::new(dtype, dims)?,
        std::iter::repeat_with(|| (2.0 * random.f64() - 1.0) * limit),
    )
}

impl Stem {
    /// As an exporter writes it. The result is dequantized, so that the plan chooses the 8-bit one's layout.
    fn graph(&self) -> Result<Graph> {
        let mut builder = Builder::new();
        let filters = [self.outputs, self.image[1], self.conv.kernel[0], self.conv.kernel[1]];
        let depth: usize = filters[1..].iter().product();
        let [source, result] =
            [(0.0113, 0), (0.0171, 1)].map(|(scale, at)| Quant::new(scale, self.zero_points[at]));

        let x = builder.input("image", DType::F32, &self.image)?;
        let x = builder.quantize(x, self.dtype, source)?;
        let x = builder.dequantize(x, source)?;
        let weights = builder.constant(uniform(DType::S8, &filters, 128.0)?)?;
        let weights = builder.dequantize(weights, Quant::new(0.013 / (depth as f32).sqrt(), 0))?;
        let bias = builder.constant(uniform(DType::F32, &filters[..1], 1.0)?)?;
        let x = builder.conv(x, weights, Some(bias), self.conv, 1)?;
        let x = builder.unary(self.activation, x)?;
        let mut x = builder.quantize(x, self.dtype, result)?;
        if let Some((window, ceil)) = self.pool {
            x = builder.pool(Pooling::Max, x, window, ceil)?;
        }
        let x = builder.dequantize(x, result)?;
        let x = builder.pool(Pooling::Average, x, Window::new([1; 2]), false)?;
        builder.output("features", x)?;
        builder.finish()
    }

    fn check(&self, device: &Device, bounds: Bounds) -> Result<()> {
        let mut runner =
            Runner::new(Plan::new(device, &self.graph()?, &Options { bounds, ..Options::default() })?)?;
        let first = &runner.plan().steps()[0];
        let what = format!("{} in {}", first.problem(), first.config());
        assert_eq!(first.problems().len(), 2 + usize::from(self.pool.is_some()), "{what}");
        let findings = runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?;
        assert!(findings.is_empty(), "{what}: {findings:#?}");
        Ok(())
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_stem_is_one_kernel_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    STEMS.iter().try_for_each(|stem| stem.check(&device, Bounds::default()))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_stem_is_right_in_other_tiles_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    [[1, 8, 16, 8], [7, 16, 64, 4], [16, 8, 32, 4]].into_iter().try_for_each(|setting| {
        let knobs = ["tile_height", "tile_width", "warp_n", "warps"].into_iter().zip(setting);
        STEMS[1].check(
            &device,
            knobs.fold(Bounds::default(), |bounds, (name, value)| bounds.knob(name, value..=value)),
        )
    })
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_stem_pools_its_sums_on_cuda() -> Result<()> {
    let (device, activation) = (Device::new(DeviceKind::Cuda)?, Unary::Clip { low: -1.0, high: 1.5 });
    let stems = [
        Stem { image: [1, 3, 32, 20], activation, ..RESNET },
        Stem { image: [450, 3, 32, 20], activation, zero_points: [37, 11], ..RESNET },
        Stem {
            image: [140, 3, 23, 47],
            activation,
            dtype: DType::U8,
            zero_points: [0, 100],
            outputs: 40,
            ..RESNET
        },
        Stem { image: [140, 4, 9, 17], activation: Unary::Relu, conv: window(3, 2, 0), ..RESNET },
    ];
    stems.iter().try_for_each(|stem| stem.check(&device, Bounds::default().template("stem_wgmma")))
}
