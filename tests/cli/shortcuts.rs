//! A projection shortcut, the convolution that adds it and the one after that, as one CUDA kernel.

use qfuse::graph::{Builder, Graph, Value};
use qfuse::op::{Binary, Pooling, Unary, Window};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Bounds, DType, Device, DeviceKind, Quant, Result, Tensor};

#[derive(Clone, Copy)]
struct Block {
    batch: usize,
    side: usize,
    /// Into the block, out of it, and out of the convolution that follows, if there is one.
    channels: (usize, usize, Option<usize>),
    /// The projection's channels and stride. Without one the shortcut is an input.
    projection: Option<(usize, usize)>,
    zero_point: i32,
}

/// With enough rows for every multiprocessor to have several work tiles, and a ragged last wave.
const FIRST_STAGE: Block =
    Block { batch: 19, side: 55, channels: (64, 128, Some(64)), projection: Some((64, 1)), zero_point: -128 };

const BLOCKS: [Block; 5] = [
    FIRST_STAGE,
    Block { batch: 7, channels: (48, 192, Some(40)), projection: None, zero_point: 11, ..FIRST_STAGE },
    Block {
        batch: 6,
        channels: (128, 64, Some(128)),
        projection: Some((32, 2)),
        zero_point: -3,
        ..FIRST_STAGE
    },
    Block { batch: 5, side: 7, channels: (256, 1000, None), projection: Some((512, 2)), zero_point: 20 },
    Block { batch: 9, side: 28, channels: (80, 272, None), projection: Some((144, 2)), zero_point: -128 },
];

struct Writer {
    builder: Builder,
    quant: Quant,
    random: fastrand::Rng,
}

impl Writer {
    fn rounded(&mut self, x: Value) -> Result<Value> {
        let stored = self.builder.quantize(x, DType::S8, self.quant)?;
        self.builder.dequantize(stored, self.quant)
    }

    /// The pooling keeps the plan from fusing its way to the graph's row-major inputs and outputs.
    fn barrier(&mut self, x: Value) -> Result<Value> {
        self.builder.pool(Pooling::Average, x, Window::new([1; 2]), false)
    }

    fn input(&mut self, name: &str, dims: &[usize]) -> Result<Value> {
        let x = self.builder.input(name, DType::F32, dims)?;
        self.rounded(x)
    }

    fn conv(&mut self, x: Value, from: usize, to: usize, stride: usize) -> Result<Value> {
        let weights: Vec<i8> = (0..to * from).map(|_| self.random.i8(..)).collect();
        let weights = self.builder.constant(Tensor::new(&[to, from, 1, 1], &weights)?)?;
        let weights = self.builder.dequantize(weights, Quant::new(0.011 / (from as f32).sqrt(), 0))?;
        let x =
            self.builder.conv(x, weights, None, Window { stride: [stride; 2], ..Window::new([1; 2]) }, 1)?;
        self.rounded(x)
    }

    fn output(&mut self, name: &str, x: Value) -> Result<()> {
        let x = self.barrier(x)?;
        self.builder.output(name, x).map(drop)
    }
}

impl Block {
    fn graph(&self) -> Result<Graph> {
        let Self { batch, side, channels: (narrow, wide, next), projection, zero_point } = *self;
        let mut writer = Writer {
            builder: Builder::new(),
            quant: Quant::new(0.0171, zero_point),
            random: fastrand::Rng::with_seed(1),
        };
        let x = writer.input("x", &[batch, narrow, side, side])?;
        let (channels, stride) = projection.unwrap_or((wide, 1));
        let mut shortcut = writer.input("shortcut", &[batch, channels, side * stride, side * stride])?;
        if projection.is_some() {
            shortcut = writer.conv(shortcut, channels, wide, stride)?;
        }
        let x = writer.conv(x, narrow, wide, 1)?;
        let sum = writer.builder.binary(Binary::Add, x, shortcut)?;
        let sum = writer.builder.unary(Unary::Relu, sum)?;
        let sum = writer.rounded(sum)?;
        if let Some(next) = next {
            let following = writer.conv(sum, wide, next, 1)?;
            writer.output("next", following)?;
        }
        writer.output("block", sum)?;
        writer.builder.finish()
    }

    fn check(&self, device: &Device, bounds: Bounds) -> Result<()> {
        let plan = Plan::new(device, &self.graph()?, &Options { bounds, ..Options::default() })?;
        let longest = plan.steps().iter().max_by_key(|step| step.problems().len()).unwrap();
        let what = format!("{} in {}", longest.problem(), longest.config());
        let layers = 1 + usize::from(self.projection.is_some()) + usize::from(self.channels.2.is_some());
        assert_eq!(longest.problems().len(), layers, "{what}");
        let inputs = plan.random_inputs(0)?;
        let findings = Runner::new(plan)?.verify(&inputs, &|_, _| {})?;
        assert!(findings.is_empty(), "{what}: {findings:#?}");
        Ok(())
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn each_block_is_one_kernel_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    BLOCKS.iter().try_for_each(|block| block.check(&device, Bounds::default()))
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_block_is_right_with_any_number_of_consumers_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    [(1, 192), (2, 128), (3, 64)].into_iter().try_for_each(|(count, tile_m)| {
        let bounds = Bounds::default().knob("consumers", count..=count).knob("tile_m", tile_m..=tile_m);
        FIRST_STAGE.check(&device, bounds.knob("tile_n", 64..=64))
    })
}
