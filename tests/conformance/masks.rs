//! Attention under masks that hide whole tiles, which random ones never do.

use qfuse::{Bounds, Device, DeviceKind, Tensor};
use rayon::prelude::*;

use crate::trial::{Outcome, Trial};

/// An additive mask's value for a sequence, a query and a key.
type Mask = fn(usize, usize, usize) -> f64;

fn hiding(is_hidden: bool, fill: f64) -> f64 {
    if is_hidden { fill } else { 0.0 }
}

/// Causal with padding on either side, a sliding window, a causal bias, holes among visible keys, a fill that hides
/// nothing outright, and two different fills.
const MASKS: [Mask; 9] = [
    |batch, query, key| hiding(key > query || key > 500 - 300 * batch, f64::NEG_INFINITY),
    |batch, query, key| hiding(key > query || key < 150 * batch, f64::NEG_INFINITY),
    |batch, query, key| hiding(key > query || key < 150 * batch, f32::MIN.into()),
    |_, query, key| hiding(key > query || key + 200 < query, f32::MIN.into()),
    |_, query, key| if key > query { f64::NEG_INFINITY } else { (key as f64 - query as f64) / 64.0 },
    |_, query, key| hiding(key > query + 40 || key == 70, f64::NEG_INFINITY),
    |batch, query, key| hiding(key > query || (key * key + batch) % 7 < 3, f64::NEG_INFINITY),
    |_, query, key| hiding((query + key * key) % 5 < 2, -1.5),
    |_, query, key| hiding(key > query, f32::MIN.into()) + hiding(key % 9 == 8 && query > 200, -2.0),
];

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_skips_hidden_tiles() {
    let device = Device::new(DeviceKind::Cuda).unwrap();
    let check = |([queries, keys], [consumers, tile], dtype): ([usize; 2], [u32; 2], &str),
                 mask: Mask|
     -> Outcome {
        let mut trial = Trial::random(&format!(
            "attention 2x4x{queries}x32:2x4x32x{keys}:2x4x{keys}x32 f16 scores=mul:0.2+add key.layout=abdc \
             probabilities=ne:x+where:x:0:x0+narrow:f16 mask0.type={dtype} mask0.shape=2x1x{queries}x{keys}"
        ))?;
        let given = trial.inputs.last_mut().unwrap();
        let values =
            (0..2 * queries * keys).map(|at| mask(at / keys / queries, at / keys % queries, at % keys));
        *given = Tensor::from_values(*given.desc(), values)?;
        let bounds = Bounds::default().knob("consumers", consumers..=consumers).knob("keys", tile..=tile);
        let prepared =
            device.prepare_with(&trial.problem, &device.configurations(&trial.problem, &bounds)?[0])?;
        trial.check(&trial.run(&device, &prepared)?)
    };
    let cases = [
        ([512, 512], [2, 128], "f32"),
        ([333, 401], [1, 176], "f32"),
        ([450, 300], [3, 64], "f32"),
        ([200, 250], [2, 112], "f16"),
    ];
    (0..cases.len() * MASKS.len()).into_par_iter().for_each(|index| {
        let (case, mask) = (cases[index / MASKS.len()], index % MASKS.len());
        check(case, MASKS[mask]).unwrap_or_else(|error| panic!("{case:?} under mask {mask}: {error}"));
    });
}
