//! Poolings, reductions, softmaxes, norms, gathers, concatenations and resamplings.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::operand::{ACTIVATION_TYPES, epilogue, storage, zero_point};
use super::{Words, all, one_of, shape, sometimes, word};

/// The problem at this position of an endless cycle.
pub fn nth(position: usize) -> Words {
    match position % 15 {
        0 | 1 => pool("max"),
        2 => pool("average"),
        3 => pool("average_with_padding"),
        4 => reduce("mean"),
        5 => reduce("sum"),
        6 if position % 30 == 21 => reduce("absmax"),
        6 => reduce("max"),
        7 => reduce("min"),
        8 => softmax(),
        9 => concat(),
        10 => resample(&["none", "index"]),
        11 => norm("layer"),
        12 => norm("rms"),
        13 => gather(),
        _ => resample(&["none", "index", "2", "4"]),
    }
}

/// Gives types, a chain and storage to `head`, an op with its shape. `source` is the name of its first operand.
fn typed(head: String, attributes: Words, source: &'static str, src: Vec<usize>, dst: Vec<usize>) -> Words {
    let dtype = || select(&ACTIVATION_TYPES[..]);
    let types = prop_oneof![2 => dtype().prop_map(|both| (both, both)), 1 => (dtype(), dtype())];
    types
        .prop_flat_map(move |(from, to)| {
            all(vec![
                word(format!("{head} {from}:{to}")),
                sometimes(30, epilogue(&dst, 20)),
                attributes.clone(),
                sometimes(40, zero_point(source, from)),
                storage(source, &src, 25),
                storage("dst", &dst, 25),
            ])
        })
        .boxed()
}

fn dims() -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![
        vec(1..8_usize, 1..=4),
        (1..6_usize, 30..300_usize).prop_map(|(rows, columns)| vec![rows, columns])
    ]
}

fn pool(kind: &'static str) -> Words {
    // The input, the output, and their text. The output may end in a window that is cut off.
    let axis = |name: char| {
        (5..12_usize, 2..=3_usize, 1..=3_usize, 0..=1_usize, select(vec![1, 1, 2]), any::<bool>()).prop_map(
            move |(input, kernel, stride, padding, dilation, rounds_up)| {
                let room = input + 2 * padding - ((kernel - 1) * dilation + 1);
                let is_cut =
                    rounds_up && room % stride != 0 && (room / stride + 1) * stride < input + padding;
                let (output, gap) = (room / stride + 1 + usize::from(is_cut), dilation - 1);
                let sizes =
                    [('i', input), ('o', output), ('k', kernel), ('s', stride), ('p', padding), ('d', gap)];
                (input, output, padding, sizes.map(|(letter, size)| format!("{letter}{name}{size}")).concat())
            },
        )
    };
    (1..=2_usize, select(vec![3, 16, 20, 32]), axis('h'), axis('w'))
        .prop_flat_map(move |(batch, channels, (ih, oh, ph, height), (iw, ow, pw, width))| {
            let attributes = all(vec![
                word(format!("kind={kind} pad_after={ph}x{pw}")),
                sometimes(25, word("layout=nchw")),
            ]);
            let head = format!("pool mb{batch}ic{channels}_{height}_{width}");
            typed(head, attributes, "src", vec![batch, channels, ih, iw], vec![batch, channels, oh, ow])
        })
        .boxed()
}

fn reduce(kind: &'static str) -> Words {
    let any_axes = dims().prop_flat_map(|dims| {
        (Just(dims.clone()), dims.iter().map(|&dim| select(vec![dim, 1])).collect::<Vec<_>>(), Just(""))
    });
    let images = (1..=3_usize, select(vec![24, 64]))
        .prop_map(|(n, c)| (vec![n, c, 7, 7], vec![n, c, 1, 1], "layout=nhwc"));
    prop_oneof![2 => any_axes, 1 => images]
        .prop_flat_map(move |(src, dst, layout)| {
            let (head, attributes) =
                (format!("reduce {}:{}", shape(&src), shape(&dst)), format!("kind={kind} {layout}"));
            let on_integers = word(format!("{head} s32 {attributes}"));
            prop_oneof![4 => typed(head, word(attributes), "src", src, dst), 1 => on_integers]
        })
        .boxed()
}

fn softmax() -> Words {
    dims()
        .prop_flat_map(|dims| {
            let axis = sometimes(50, one_of((0..dims.len()).map(|axis| format!("axis={axis}"))));
            typed(format!("softmax {}", shape(&dims)), axis, "src", dims.clone(), dims)
        })
        .boxed()
}

fn norm(kind: &'static str) -> Words {
    let long_rows =
        (1..4_usize, select(vec![384, 768, 9000])).prop_map(|(rows, columns)| vec![rows, columns]);
    prop_oneof![dims(), long_rows]
        .prop_flat_map(move |dims| {
            let attributes = all(vec![word(format!("kind={kind}")), sometimes(50, word("epsilon=0.01"))]);
            typed(format!("norm {}", shape(&dims)), attributes, "src", dims.clone(), dims)
        })
        .boxed()
}

/// Along each axis, the source or the indices may be broadcast.
fn gather() -> Words {
    (dims(), 0..4_usize, 1..40_usize, vec(0..4_u8, 4))
        .prop_flat_map(|(dst, axis, length, broadcasts)| {
            let axis = axis % dst.len();
            let (mut src, mut indices) = (dst.clone(), dst.clone());
            for other in (0..dst.len()).filter(|&other| other != axis) {
                match broadcasts[other] {
                    0 => {}
                    1 => src[other] = 1,
                    _ => indices[other] = 1,
                }
            }
            src[axis] = length;
            let attributes = all(vec![word(format!("axis={axis}")), sometimes(40, word("idx.type=s32"))]);
            typed(format!("gather {}:{}", shape(&src), shape(&indices)), attributes, "src", src, dst)
        })
        .boxed()
}

fn concat() -> Words {
    (dims(), 0..4_usize, 1..20_usize, vec(select(vec![0, 1, 5, 16]), 1..=3))
        .prop_flat_map(|(dims, axis, first, others)| {
            let axis = axis % dims.len();
            let with = |length| [&dims[..axis], &[length], &dims[axis + 1..]].concat();
            let shapes: Vec<_> = [first].iter().chain(&others).map(|&length| shape(&with(length))).collect();
            let second = one_of(["", "src1.type=u8 src1.scale=0.0171", "src1.type=f32", "src1.data=const"]);
            let (attributes, total) =
                (all(vec![word(format!("axis={axis}")), second]), first + others.iter().sum::<usize>());
            typed(format!("concat {}", shapes.join(":")), attributes, "src0", with(first), with(total))
        })
        .boxed()
}

fn resample(tables: &'static [&'static str]) -> Words {
    let axis = move |tables| (select(tables), 1..8_usize, 1..10_usize);
    (vec(axis(tables), 0..=2), axis(&tables[tables.len() - 1..]))
        .prop_flat_map(|(mut axes, last)| {
            axes.push(last);
            let taps: Vec<_> = axes.iter().map(|axis| axis.0).collect();
            let (src, dst): (Vec<_>, Vec<_>) =
                axes.iter().map(|&(table, from, to)| (from, if table == "none" { from } else { to })).unzip();
            let attributes =
                all(vec![word(format!("taps={}", taps.join(":"))), sometimes(50, word("fill=-1.25"))]);
            typed(format!("resample {}:{}", shape(&src), shape(&dst)), attributes, "src", src, dst)
        })
        .boxed()
}
