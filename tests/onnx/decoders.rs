//! Decoders, with their cache fed explicitly and kept on the device. Expected values come from attention over each whole
//! sequence, written straight down in `f64`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use qfuse::fuse::{Fuser, Miss, Pattern, Rule};
use qfuse::plan::{self, Plan, Runner};
use qfuse::{DType, Device, DeviceKind, Session, Tensor, onnx};

use crate::writer::{Model, branch, node};
use crate::{assert_refused, list, scalar, tensor};

const SIZE: usize = 16;
const HEADS: usize = 4;
const POSITIONS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Spelling {
    /// `GroupQueryAttention` takes the queries, keys and values as one input, and rotates them.
    Packed,
    /// `RotaryEmbedding`s come before it.
    Separate,
    /// They come before a `MultiHeadAttention`, which concatenates its past.
    MultiHead,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    spelling: Spelling,
    shared: usize,
    pairs: usize,
    interleaved: bool,
    window: Option<usize>,
    softcap: f32,
    /// Whether the cache's head size is a symbol.
    has_open_size: bool,
    /// Past this many tokens, an `If` chooses tables of half the angles.
    long_from: Option<usize>,
}

const PLAIN: Layer = Layer {
    spelling: Spelling::Packed,
    shared: 2,
    pairs: SIZE / 2,
    interleaved: false,
    window: None,
    softcap: 0.0,
    has_open_size: false,
    long_from: None,
};

const LAYERS: [Layer; 5] = [
    PLAIN,
    Layer {
        shared: 1,
        pairs: 4,
        interleaved: true,
        window: Some(3),
        softcap: 1.5,
        has_open_size: true,
        ..PLAIN
    },
    Layer { spelling: Spelling::Separate, interleaved: true, ..PLAIN },
    Layer { spelling: Spelling::MultiHead, shared: HEADS, ..PLAIN },
    Layer { spelling: Spelling::Separate, pairs: 4, has_open_size: true, long_from: Some(5), ..PLAIN },
];

impl Layer {
    /// The angle in a run after which the sequence is `total` long.
    fn angle(self, total: usize, position: usize, pair: usize) -> f64 {
        let factor = if self.long_from.is_some_and(|from| total > from) { 0.5 } else { 1.0 };
        factor * position as f64 * 0.7_f64.powi(pair as i32)
    }

    fn width(self) -> usize {
        (HEADS + 2 * self.shared) * SIZE
    }

    fn model(self) -> Vec<u8> {
        let table = |function: fn(f64) -> f64, total: usize| {
            let values = (0..POSITIONS * self.pairs)
                .map(|at| function(self.angle(total, at / self.pairs, at % self.pairs)) as f32);
            tensor(&[POSITIONS, self.pairs], &Vec::from_iter(values))
        };
        let size = if self.has_open_size { "size".into() } else { SIZE.to_string() };
        let (past, interleaved) = (format!("batch {} past {size}", self.shared), self.interleaved.into());
        let model = Model::new(17)
            .input("x", DType::F32, &format!("batch sequence {}", self.width()))
            .input("past_key_values.0.key", DType::F32, &past)
            .input("attention_mask", DType::S64, "batch total")
            .input("position_ids", DType::S64, "batch sequence")
            .input("past_key_values.0.value", DType::F32, &past)
            .output("present.0.key")
            .output("present.0.value")
            .constant("one", scalar(1_i64))
            .constant("axes", list(&[1_i64]))
            .constant("widths", list(&[HEADS, self.shared, self.shared].map(|heads| (heads * SIZE) as i64)));
        let add_table = |model: Model, (name, function): (&str, fn(f64) -> f64)| {
            let choice =
                |total| branch(vec![node("Constant", "", "r").tensor("value", &table(function, total))], "r");
            match self.long_from {
                Some(_) => model.node(
                    node("If", "is_long", name)
                        .graph("then_branch", choice(POSITIONS))
                        .graph("else_branch", choice(0)),
                ),
                None => model.constant(name, table(function, 0)),
            }
        };
        let model = add_table(add_table(model, ("cos", f64::cos)), ("sin", f64::sin))
            .constant("long_from", scalar(self.long_from.unwrap_or(0) as i64));
        let rotation = |inputs, output, heads: usize| {
            let whole = node("com.microsoft.RotaryEmbedding", inputs, output).int("interleaved", interleaved);
            match 2 * self.pairs {
                SIZE => whole,
                features => whole.int("rotary_embedding_dim", features as i64).int("num_heads", heads as i64),
            }
        };
        let (pasts, outputs) =
            ("past_key_values.0.key past_key_values.0.value", "y present.0.key present.0.value");
        let grouped = |operands: &str, tables: &str| {
            node(
                "com.microsoft.GroupQueryAttention",
                &format!("{operands} {pasts} seqlens total {tables}"),
                outputs,
            )
            .int("kv_num_heads", self.shared as i64)
            .int("local_window_size", self.window.map_or(-1, |keys| keys as i64))
            .float("softcap", self.softcap)
        };
        let attention = match self.spelling {
            Spelling::Packed => {
                grouped("x _ _", "cos sin").int("do_rotary", 1).int("rotary_interleaved", interleaved)
            }
            Spelling::Separate => grouped("turned_q turned_k v", ""),
            Spelling::MultiHead => node(
                "com.microsoft.MultiHeadAttention",
                &format!("turned_q turned_k v _ _ _ {pasts}"),
                outputs,
            )
            .int("unidirectional", 1),
        };
        let nodes = [
            node("ReduceSum", "attention_mask axes", "lengths"),
            node("Sub", "lengths one", "last_rows"),
            node("Cast", "last_rows", "seqlens").int("to", 6),
            node("Shape", "attention_mask", "shape"),
            node("Gather", "shape one", "length"),
            node("Cast", "length", "total").int("to", 6),
            node("Greater", "length long_from", "is_long"),
            node("Split", "x widths", "q k v").int("axis", 2),
            rotation("q position_ids cos sin", "turned_q", HEADS),
            rotation("k position_ids cos sin", "turned_k", self.shared),
            attention.int("num_heads", HEADS as i64),
        ];
        nodes.into_iter().fold(model, Model::node).encode()
    }

    fn session(self, kind: DeviceKind) -> Session {
        let model = onnx::Model::from_bytes(self.model()).unwrap();
        Session::builder().device(Device::new(kind).unwrap()).load(model).unwrap()
    }

    /// The queries, keys and values of a sequence's token.
    fn token(self, sequence: usize, position: usize) -> Vec<f32> {
        let mut random = fastrand::Rng::with_seed((sequence * POSITIONS + position) as u64);
        (0..self.width()).map(|_| 4.0 * random.f32() - 2.0).collect()
    }

    /// The result for the token at `position`. `totals` has the mask's length in the run that gave each token.
    fn expected(self, sequence: usize, position: usize, totals: &[usize]) -> Vec<f64> {
        let head = |position: usize, index: usize, is_rotated: bool| {
            let mut x = Vec::from_iter(
                self.token(sequence, position)[index * SIZE..][..SIZE].iter().map(|&x| f64::from(x)),
            );
            for pair in (0..self.pairs).filter(|_| is_rotated) {
                let (re, im) =
                    if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, self.pairs + pair) };
                let (sin, cos) = self.angle(totals[position], position, pair).sin_cos();
                (x[re], x[im]) = (x[re] * cos - x[im] * sin, x[im] * cos + x[re] * sin);
            }
            x
        };
        let attend = |index: usize| {
            let (query, shared, cap) =
                (head(position, index, true), index * self.shared / HEADS, f64::from(self.softcap));
            let (mut sums, mut total) = ([0.0; SIZE], 0.0);
            for seen in (0..=position).rev().take(self.window.unwrap_or(usize::MAX)) {
                let score =
                    query.iter().zip(head(seen, HEADS + shared, true)).map(|(q, k)| q * k).sum::<f64>() / 4.0;
                let weight = (if cap > 0.0 { cap * (score / cap).tanh() } else { score }).exp();
                total += weight;
                sums.iter_mut()
                    .zip(head(seen, HEADS + self.shared + shared, false))
                    .for_each(|(sum, v)| *sum += weight * v);
            }
            sums.map(|sum| sum / total)
        };
        (0..HEADS).flat_map(attend).collect()
    }
}

/// A batch of sequences that are fed a few tokens at a time.
struct Conversation {
    layer: Layer,
    masks: Vec<Vec<i64>>,
    /// For each sequence and token, the mask's length when it was fed.
    totals: Vec<Vec<usize>>,
}

impl Conversation {
    fn new(layer: Layer, batch: usize) -> Self {
        Self { layer, masks: vec![Vec::new(); batch], totals: vec![Vec::new(); batch] }
    }

    /// Gives each sequence its count of tokens, padded on the right. If `run` succeeds, checks its result and keeps them.
    fn feed(
        &mut self,
        counts: &[usize],
        run: impl FnOnce(&[(&str, &Tensor)]) -> qfuse::Result<Tensor>,
    ) -> qfuse::Result<()> {
        let (layer, batch, length) = (self.layer, counts.len(), *counts.iter().max().unwrap());
        let (mut masks, mut places) = (self.masks.clone(), Vec::new());
        for (sequence, (mask, &count)) in masks.iter_mut().zip(counts).enumerate() {
            let held = mask.iter().sum::<i64>() as usize;
            places.extend((0..length).map(|at| (sequence, held + at, at < count)));
            mask.extend((0..length).map(|at| i64::from(at < count)));
        }
        let x = Vec::from_iter(
            places.iter().flat_map(|&(sequence, position, _)| layer.token(sequence, position)),
        );
        let y = run(&[
            ("x", &tensor(&[batch, length, layer.width()], &x)),
            ("attention_mask", &tensor(&[batch, masks[0].len()], &masks.concat())),
            (
                "position_ids",
                &tensor(&[batch, length], &Vec::from_iter(places.iter().map(|place| place.1 as i64))),
            ),
        ])?;
        assert_eq!(y.dims(), [batch, length, HEADS * SIZE]);
        for (totals, &count) in self.totals.iter_mut().zip(counts) {
            totals.extend(vec![masks[0].len(); count]);
        }
        for (row, (sequence, position, is_real)) in
            Vec::from_iter(y.values()).chunks(HEADS * SIZE).zip(places)
        {
            let expected = || layer.expected(sequence, position, &self.totals[sequence]);
            let is_right = !is_real || row.iter().zip(expected()).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(is_right, "{layer:?}: token {position} of sequence {sequence} is {row:?}");
        }
        self.masks = masks;
        Ok(())
    }
}

/// A prompt, tokens, a second prompt and a token; then a padded batch, where the spelling has lengths.
fn turns(layer: Layer) -> Vec<Vec<Vec<usize>>> {
    let single = [3, 1, 1, 1, 1, 2, 1].map(|count| vec![count]).to_vec();
    let padded = vec![vec![4, 2], vec![1, 1], vec![1, 1]];
    [single].into_iter().chain((layer.spelling != Spelling::MultiHead).then_some(padded)).collect()
}

fn decodes(kind: DeviceKind) {
    for layer in LAYERS {
        let session = layer.session(kind);
        for turns in turns(layer) {
            let batch = turns[0].len();
            let mut pasts = vec![tensor::<f32>(&[batch, layer.shared, 0, SIZE], &[]); 2];
            let mut cache = session.kv_cache(batch, POSITIONS).unwrap();
            let (mut explicit, mut kept) = (Conversation::new(layer, batch), Conversation::new(layer, batch));
            for counts in turns {
                let with_pasts = |inputs: &[(&str, &Tensor)]| {
                    let named =
                        [("past_key_values.0.key", &pasts[0]), ("past_key_values.0.value", &pasts[1])];
                    let mut outputs = session.run(&[inputs, &named].concat())?;
                    pasts = outputs.split_off(1);
                    Ok(outputs.remove(0))
                };
                explicit.feed(&counts, with_pasts).unwrap();
                kept.feed(&counts, |inputs| Ok(session.run_cached(&mut cache, inputs)?.remove(0))).unwrap();
                assert_eq!(cache.len(), pasts[0].dims()[2]);
            }
        }

        let model = onnx::Model::from_bytes(layer.model()).unwrap();
        let (step, values) = model.decoding_step(7, &Default::default()).unwrap();
        let graph =
            step.import(&onnx::Options { values: values.clone(), ..Default::default() }).unwrap().graph;
        let plan = Plan::new(session.device(), &graph, &Default::default()).unwrap();
        let ops = Vec::from_iter(plan.steps().iter().map(|step| step.op()));
        match layer.spelling {
            Spelling::MultiHead => assert!(ops.contains(&"cached_attention"), "{ops:?}"),
            _ => assert_eq!(ops, ["reduce", "cached_attention"]),
        }
        let inputs = Vec::from_iter(plan.inputs().iter().map(|port| values[&port.name].clone()));
        let findings = Runner::new(plan).unwrap().verify(&inputs, &|_, _| {}).unwrap();
        assert!(findings.is_empty(), "{findings:#?}");
    }
}

#[test]
fn reference_decodes() {
    decodes(DeviceKind::Reference);
}

#[test]
fn cpu_decodes() {
    decodes(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_decodes() {
    decodes(DeviceKind::Cuda);
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn vulkan_decodes() {
    decodes(DeviceKind::Vulkan);
}

#[test]
fn one_plan_serves_every_position() {
    let prepared = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&prepared);
    let builder = Session::builder().progress(move |_, _| _ = count.fetch_add(1, Ordering::Relaxed));
    let model = onnx::Model::from_bytes(PLAIN.model()).unwrap();
    let session =
        builder.device(Device::new(DeviceKind::Cpu).unwrap()).plan_each_shape().load(model).unwrap();
    for _ in 0..2 {
        let (mut cache, mut conversation) =
            (session.kv_cache(1, POSITIONS).unwrap(), Conversation::new(PLAIN, 1));
        for _ in 0..POSITIONS {
            conversation.feed(&[1], |inputs| Ok(session.run_cached(&mut cache, inputs)?.remove(0))).unwrap();
        }
    }
    assert_eq!(prepared.load(Ordering::Relaxed), 2, "the sum of the mask, and the attention");
}

#[test]
fn a_scalar_may_steer_a_token() {
    let past = format!("1 1 past {SIZE}");
    let attention = node(
        "com.microsoft.GroupQueryAttention",
        "x x x past_k past_v seqlens total",
        "mixed present_k present_v",
    );
    let model = Model::new(17)
        .input("kept", DType::S64, "")
        .input("x", DType::F32, &format!("1 sequence {SIZE}"))
        .input("past_k", DType::F32, &past)
        .input("past_v", DType::F32, &past)
        .input("seqlens", DType::S32, "1")
        .input("total", DType::S32, "1")
        .output("present_k")
        .output("present_v")
        .constant("zero", list(&[0_i64]))
        .constant("last", list(&[2_i64]))
        .node(attention.int("num_heads", 1).int("kv_num_heads", 1))
        .node(node("Unsqueeze", "kept zero", "end"))
        .node(node("Slice", "mixed zero end last", "y"));
    let model = onnx::Model::from_bytes(model.encode()).unwrap();
    let (step, values) = model.decoding_step(2, &Default::default()).unwrap();
    let graph = step.import(&onnx::Options { values, ..Default::default() }).unwrap().graph;
    assert_eq!(graph.outputs().len(), 1, "a token that is appended in place has no presents");

    let session = Session::builder().device(Device::new(DeviceKind::Cpu).unwrap()).load(model).unwrap();
    let (mut cache, x) = (session.kv_cache(1, 3).unwrap(), tensor(&[1, 1, SIZE], &[2.0_f32; SIZE]));
    for (cached, kept) in (0_i32..).zip([3, 3, 5]) {
        let inputs = [
            ("kept", &scalar(kept as i64)),
            ("x", &x),
            ("seqlens", &list(&[cached])),
            ("total", &list(&[cached + 1])),
        ];
        let y = session.run_cached(&mut cache, &inputs).unwrap().remove(0);
        assert!(y.dims() == [1, 1, kept] && y.values().all(|mean| (mean - 2.0).abs() < 1e-5), "{y:?}");
    }
}

#[test]
fn the_last_layer_reads_a_tied_table_where_it_lies() {
    const WORDS: usize = 1 << 16;
    let mut table = vec![0.0_f32; WORDS * 64];
    (table[64 + 5], table[(WORDS - 1) * 64 + 5]) = (2.0, -3.0);
    let model = Model::new(17)
        .input("ids", DType::S64, "1")
        .constant("table", tensor(&[WORDS, 64], &table))
        .node(node("Gather", "table ids", "embedded"))
        .node(node("Gemm", "embedded table", "y").int("transB", 1));
    let plan = Plan::new(&Device::new(DeviceKind::Cpu).unwrap(), &model.load().unwrap(), &Default::default())
        .unwrap();
    assert!(plan.steps()[1].implementation().contains("gemm:"), "{}", plan.steps()[1].implementation());
    let logits = Runner::new(plan).unwrap().run(&[list(&[1_i64])]).unwrap()[0].to_vec::<f32>().unwrap();
    assert_eq!([logits[0], logits[1], logits[WORDS - 1]], [0.0, 4.0, -6.0]);
}

#[test]
fn a_longer_past_is_not_fused_again() {
    for layer in [PLAIN, LAYERS[3]] {
        let attempts = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&attempts);
        let counter = Rule::new("count", [Pattern::compute()], move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            Err(Miss::Unrelated)
        });
        let options = plan::Options { fuser: Fuser::new().rule(counter), ..Default::default() };
        let builder = Session::builder().device(Device::new(DeviceKind::Cpu).unwrap()).options(&options);
        let session = builder.load(onnx::Model::from_bytes(layer.model()).unwrap()).unwrap();
        let (mut cache, mut conversation) =
            (session.kv_cache(1, POSITIONS).unwrap(), Conversation::new(layer, 1));
        let fused_so_far = [3, 2, 2, 3].map(|count| {
            conversation
                .feed(&[count], |inputs| Ok(session.run_cached(&mut cache, inputs)?.remove(0)))
                .unwrap();
            attempts.load(Ordering::Relaxed)
        });
        assert!(fused_so_far[0] > 0 && fused_so_far == [fused_so_far[0]; 4], "{layer:?}: {fused_so_far:?}");
    }
}

#[test]
fn a_refused_run_leaves_the_cache_usable() {
    for layer in [PLAIN, LAYERS[3]] {
        let session = layer.session(DeviceKind::Cpu);
        let (mut cache, mut conversation) = (session.kv_cache(1, 5).unwrap(), Conversation::new(layer, 1));
        let mut feed = |conversation: &mut Conversation, count| {
            conversation.feed(&[count], |inputs| Ok(session.run_cached(&mut cache, inputs)?.remove(0)))
        };
        assert_refused(feed(&mut conversation, 6), "the cache is full: it holds 0 of 5 tokens, and 6 more");
        feed(&mut conversation, 3).unwrap();
        feed(&mut conversation, 1).unwrap();
        assert_refused(feed(&mut conversation, 2), "the cache is full");
        if layer.spelling == Spelling::Packed {
            assert_refused(feed(&mut Conversation::new(layer, 1), 1), "must cover the 4 cached tokens");
            assert_refused(feed(&mut Conversation::new(layer, 1), 2), "does the mask cover them");
        }
        feed(&mut conversation, 1).unwrap();
        assert_refused(feed(&mut conversation, 1), "the cache is full: it holds 5 of 5");

        assert_refused(layer.session(DeviceKind::Cpu).run_cached(&mut cache, &[]), "another session");
        cache.clear();
        Conversation::new(layer, 1)
            .feed(&[2], |inputs| Ok(session.run_cached(&mut cache, inputs)?.remove(0)))
            .unwrap();
    }
    let digits =
        Session::builder().device(Device::new(DeviceKind::Reference).unwrap()).open("assets/digits.onnx");
    assert_refused(digits.unwrap().kv_cache(1, 8), "the model has no cache");
}
