//! Generates 100 greedy tokens with a decoder whose cache stays on the device, and prints their ids.
//!
//! ```sh
//! python scripts/make_decoder.py SmolLM2-135M smol.onnx --trained HuggingFaceTB/SmolLM2-135M-Instruct
//! cargo run --release --example generate -- smol.onnx 6403 1980 253 655
//! ```

use std::error::Error;
use std::time::Instant;

use qfuse::{Session, Tensor};

const NEW_TOKENS: usize = 100;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: generate MODEL.onnx TOKEN_ID...")?;
    let mut tokens: Vec<i64> = arguments.map(|id| id.parse()).collect::<Result<_, _>>()?;
    if tokens.is_empty() {
        return Err("the prompt needs at least one token id".into());
    }

    let session = Session::open(path)?;
    let takes_positions = session.inputs().iter().any(|input| input.name == "position_ids");
    let (prompt, mut times) = (tokens.len(), Vec::new());
    let mut cache = session.kv_cache(1, prompt + NEW_TOKENS)?;
    for _ in 0..NEW_TOKENS {
        // The first run takes the whole prompt, and each later one the newest token.
        let (start, seen, total) = (Instant::now(), cache.len(), tokens.len());
        let ids = Tensor::new(&[1, total - seen], &tokens[seen..])?;
        let mask = Tensor::new(&[1, total], &vec![1_i64; total])?;
        let positions = Tensor::new(ids.dims(), &Vec::from_iter(seen as i64..total as i64))?;
        let inputs = [("input_ids", &ids), ("attention_mask", &mask), ("position_ids", &positions)];
        let logits = session.run_cached(&mut cache, &inputs[..2 + usize::from(takes_positions)])?.remove(0);
        times.push(start.elapsed());

        let words = logits.desc().len() / (total - seen);
        let last = logits.values().skip(logits.desc().len() - words).zip(0..);
        tokens.push(last.max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("the model has no words")?.1);
    }

    println!("{}", Vec::from_iter(tokens[prompt..].iter().map(i64::to_string)).join(" "));
    times.sort();
    println!(
        "{:.1} tokens/s on {}, at the median",
        times[NEW_TOKENS / 2].as_secs_f64().recip(),
        session.device().kind()
    );
    Ok(())
}
