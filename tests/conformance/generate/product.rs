//! Convolutions and matrix products.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use qfuse::op::Window;

use super::operand::{epilogue, is_int8, parameter, storage, zero_point};
use super::{Scale, Words, all, one_of, shape, sometimes, word};

/// A product before it has types.
#[derive(Clone, Debug)]
struct Geometry {
    /// The op, its shape, and any attributes of the shape.
    text: String,
    is_conv: bool,
    src: Vec<usize>,
    weights: Vec<usize>,
    dst: Vec<usize>,
}

impl Geometry {
    fn conv(
        batch: usize,
        groups: usize,
        [ic, oc]: [usize; 2],
        [ih, iw]: [usize; 2],
        window: Window,
    ) -> Option<Self> {
        let Window { kernel: [kh, kw], stride: [sh, sw], pad_before: [ph, pw], .. } = window;
        let ([oh, ow], [dh, dw]) =
            (window.output_size([ih, iw]).ok()?, window.dilation.map(|dilation| dilation - 1));
        let (src, weights) = (vec![batch, groups * ic, ih, iw], vec![groups * oc, ic, kh, kw]);
        let text = format!(
            "conv g{groups}mb{batch}ic{}oc{}_ih{ih}oh{oh}kh{kh}sh{sh}ph{ph}dh{dh}_iw{iw}ow{ow}kw{kw}sw{sw}pw{pw}dw{dw} pad_after={}",
            src[1],
            weights[0],
            shape(&window.pad_after)
        );
        Some(Self { text, is_conv: true, src, weights, dst: vec![batch, groups * oc, oh, ow] })
    }

    /// The weights' batch is the source's, or broadcasts to it.
    fn linear(batch: &[usize], weights_batch: &[usize], [rows, depth, columns]: [usize; 3]) -> Self {
        let (src, weights) = ([batch, &[rows, depth]].concat(), [weights_batch, &[depth, columns]].concat());
        let text = format!("linear {}:{}", shape(&src), shape(&weights));
        Self { text, is_conv: false, src, weights, dst: [batch, &[rows, columns]].concat() }
    }

    fn output_axis(&self) -> usize {
        if self.is_conv { 0 } else { self.weights.len() - 1 }
    }

    fn is_within(&self, scale: Scale) -> bool {
        let count = |dims: &[usize]| dims.iter().product::<usize>();
        let depth = if self.is_conv { count(&self.weights[1..]) } else { self.src[self.src.len() - 1] };
        let (most_elements, most_products) =
            if scale == Scale::Gpu { (1 << 19, 1 << 29) } else { (1 << 13, 1 << 21) };
        [&self.src, &self.weights].iter().all(|dims| count(dims) <= 4 * most_elements)
            && count(&self.dst) <= most_elements
            && count(&self.dst) * depth <= most_products
    }
}

/// Layers of the kind that tensor cores are made for, with ragged edges.
pub fn tiled(scale: Scale) -> Words {
    tiled_geometry(scale).prop_flat_map(|geometry| typed(geometry, 6, types(6))).boxed()
}

/// The same layers and grouped ones, with each pair of types that the tensor cores take as 16-bit terms.
pub fn floats(scale: Scale) -> Words {
    let types = (
        select(vec!["f16", "f16", "bf16", "f32"]),
        select(vec!["f16", "bf16", "f32", "s8"]),
        select(vec!["f32", "f16", "s8"]),
    );
    prop_oneof![3 => tiled_geometry(scale), 1 => grouped_geometry(scale)]
        .prop_flat_map(move |geometry| typed(geometry, 10, types.clone().boxed()))
        .boxed()
}

/// Convolutions with several groups in a tile, and with groups that straddle tiles.
pub fn grouped(scale: Scale) -> Words {
    grouped_geometry(scale).prop_flat_map(|geometry| typed(geometry, 6, types(2))).boxed()
}

fn grouped_geometry(scale: Scale) -> BoxedStrategy<Geometry> {
    let channels = || select(vec![2, 4, 4, 8, 12, 16, 24, 32, 56]);
    (
        1..=3_usize,
        select(vec![4, 8, 12, 32]),
        [channels(), channels()],
        [5..20_usize, 5..20],
        select(vec![1, 3, 3]),
        1..=2_usize,
    )
        .prop_filter_map("too large", move |(batch, groups, channels, image, kernel, stride)| {
            let pad = [kernel / 2; 2];
            let window =
                Window { stride: [stride; 2], pad_before: pad, pad_after: pad, ..Window::new([kernel; 2]) };
            Geometry::conv(batch, groups, channels, image, window)
                .filter(|geometry| geometry.is_within(scale))
        })
        .boxed()
}

fn tiled_geometry(scale: Scale) -> BoxedStrategy<Geometry> {
    let channels = || select(vec![16, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320]);
    let (side, rows) = if scale == Scale::Gpu { (7..24_usize, 60..700_usize) } else { (3..12, 1..100) };
    let window = (select(vec![1, 1, 3, 3, 3, 5]), select(vec![1, 1, 2]), select(vec![1, 1, 1, 2]), 0..5_u8)
        .prop_map(|(kernel, stride, dilation, padding): (usize, usize, usize, u8)| {
            let same = kernel / 2 * dilation;
            let [before, after] =
                [padding > 1, padding > 0].map(|is_padded| [if is_padded { same } else { 0 }; 2]);
            Window {
                kernel: [kernel; 2],
                stride: [stride; 2],
                dilation: [dilation; 2],
                pad_before: before,
                pad_after: after,
            }
        });
    let image = [side.clone(), side];
    let stem = Window { stride: [2; 2], pad_before: [3; 2], pad_after: [3; 2], ..Window::new([7; 2]) };
    let geometry = prop_oneof![
        12 => (1..=4_usize, [channels(), channels()], image.clone(), window.clone())
            .prop_map(|(batch, channels, image, window)| Geometry::conv(batch, 1, channels, image, window)),
        2 => (1..=3_usize, select(vec![32, 64]), image.clone())
            .prop_map(move |(batch, outputs, image)| Geometry::conv(batch, 1, [3, outputs], image.map(|side| 2 * side + side % 2), stem)),
        2 => (1..=3_usize, channels(), image, window)
            .prop_map(|(batch, groups, image, window)| Geometry::conv(batch, groups, [1, 1], image, window)),
        7 => (prop_oneof![5 => rows, 1 => 1..17_usize], channels(), channels())
            .prop_map(|(rows, depth, columns)| Some(Geometry::linear(&[], &[], [rows, depth, columns]))),
    ];
    geometry
        .prop_filter_map("too large", move |geometry| geometry.filter(|geometry| geometry.is_within(scale)))
        .boxed()
}

/// Small products of every shape and layout.
pub fn general() -> Words {
    let pair = |sizes: &'static [usize]| [select(sizes), select(sizes)];
    let window = (
        pair(&[1, 2, 3, 3, 4]),
        pair(&[1, 1, 2, 3]),
        pair(&[1, 1, 2, 3]),
        pair(&[0, 1, 2]),
        pair(&[0, 1, 3]),
    )
        .prop_map(|(kernel, stride, dilation, pad_before, pad_after)| Window {
            kernel,
            stride,
            dilation,
            pad_before,
            pad_after,
        });
    let channels = prop_oneof![
        3 => (Just(1), [1..20_usize, 1..20]),
        2 => (2..=4_usize, [1..9_usize, 1..9]),
        1 => (2..20_usize, [1..2_usize, 1..3]),
    ];
    let batch = || prop_oneof![1 => Just(0), 14 => 1..=3_usize];
    let conv = (batch(), channels, [1..12_usize, 1..12], window).prop_map(
        |(batch, (groups, channels), image, window)| Geometry::conv(batch, groups, channels, image, window),
    );
    let size = || prop_oneof![1 => Just(1), 4 => 1..40_usize];
    let linear = (vec(batch(), 0..=2), 0..4, [size(), size(), size()]).prop_map(|(batch, sharing, sizes)| {
        let mut weights_batch = if sharing < 2 { Vec::new() } else { batch.clone() };
        weights_batch.iter_mut().take(usize::from(sharing == 3)).for_each(|dim| *dim = 1);
        Some(Geometry::linear(&batch, &weights_batch, sizes))
    });
    prop_oneof![conv, linear]
        .prop_filter_map("too large", |geometry| geometry.filter(|geometry| geometry.is_within(Scale::Host)))
        .prop_flat_map(|geometry| typed(geometry, 25, types(25)))
        .boxed()
}

/// Those of the source, the weights and the result.
type Types = BoxedStrategy<(&'static str, &'static str, &'static str)>;

fn types(unusual: u32) -> Types {
    let weights = prop_oneof![100 - unusual => Just("s8"), unusual => Just("u8")];
    let integer = (
        select(vec!["s8", "u8"]),
        weights,
        select(vec!["s8", "s8", "s8", "u8", "u8", "f32", "bf16", "f16", "s32"]),
    );
    let float = select(vec![
        ("f32", "f32", "f32"),
        ("bf16", "bf16", "bf16"),
        ("f16", "f16", "f32"),
        ("f32", "s8", "u8"),
    ]);
    prop_oneof![200 - unusual => integer, unusual => float].boxed()
}

/// `unusual` is the percentage of the operands that have each rare attribute.
fn typed(geometry: Geometry, unusual: u32, types: Types) -> Words {
    types
        .prop_flat_map(move |(src, weights, dst)| {
            let (is_scaled, mut head) = (dst != "s32", geometry.text.splitn(3, ' ').collect::<Vec<_>>());
            let types = format!("{src}:{weights}:{dst}");
            head.insert(2, &types);
            let rarely = |words| sometimes(unusual, words);
            let bias = [
                "bias=none",
                "bias.data=input",
                "bias.type=s32",
                "bias.type=bf16",
                "bias.type=s32 bias.scale=1e-5",
            ];
            let is_batched = !geometry.is_conv && geometry.weights.len() > 2;
            all(vec![
                word(head.join(" ")),
                if is_scaled { epilogue(&geometry.dst, unusual) } else { word("") },
                source_quantization(&geometry, src, is_scaled, unusual),
                weights_quantization(&geometry, weights, is_scaled, unusual),
                sometimes(if is_batched { 80 } else { unusual }, word("wei.data=input")),
                sometimes(50, one_of(&bias[..if is_scaled && is_int8(src) { bias.len() } else { 2 }])),
                if is_int8(dst) { rarely(parameter("dst.scale", "tensor")) } else { word("") },
                zero_point("dst", dst),
                if geometry.is_conv { rarely(word("layout=nchw")) } else { word("") },
                storage("src", &geometry.src, unusual),
                storage("wei", &geometry.weights, unusual),
                storage("dst", &geometry.dst, unusual),
            ])
        })
        .boxed()
}

fn source_quantization(geometry: &Geometry, dtype: &str, is_scaled: bool, unusual: u32) -> Words {
    if !is_int8(dtype) {
        return word("");
    }
    let rows = if geometry.is_conv { "tensor".into() } else { (geometry.src.len() - 2).to_string() };
    let tensor = |key| prop_oneof![1 => parameter(key, "tensor"), 2 => parameter(key, &rows)].boxed();
    let zero_point = prop_oneof![100 - unusual => zero_point("src", dtype), unusual => tensor("src.zp")];
    all(vec![zero_point.boxed(), if is_scaled { sometimes(unusual, tensor("src.scale")) } else { word("") }])
}

fn weights_quantization(geometry: &Geometry, dtype: &str, is_scaled: bool, unusual: u32) -> Words {
    if !is_int8(dtype) {
        return word("");
    }
    let channels = parameter("wei.zp", &geometry.output_axis().to_string());
    let zero_point = sometimes(2 * unusual, prop_oneof![zero_point("wei", dtype), channels].boxed());
    let scale = one_of(["wei.scale=0.00071", "wei.scale.data=input"]);
    all(vec![zero_point, if is_scaled { sometimes(30, scale) } else { word("") }])
}
