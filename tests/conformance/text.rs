//! The text form loses nothing, and no text makes the parser panic.

use fastrand::Rng;
use qfuse::Problem;

use crate::generate::{Scale, attentions, problems, weight_only};

#[test]
fn every_problem_reads_back_as_itself() {
    for text in [problems(Scale::Host, 600), attentions(Scale::Host), weight_only(Scale::Host)].concat() {
        let problem: Problem = text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
        let again: Problem = problem.to_string().parse().unwrap_or_else(|error| panic!("{problem}: {error}"));
        // The parts are compared field by field, where whole problems are compared by their text.
        let is_same =
            (problem.op(), problem.post_ops(), problem.dst()) == (again.op(), again.post_ops(), again.dst());
        assert!(is_same && problem == again, "{text} became {problem}, and then {again}");
    }
}

#[test]
fn damaged_text_is_read_or_refused() {
    const PIECES: &str =
        "0 1 3 - x : + = . _ g é per none scalar NaN 1e39 18446744073709551615 70368744177664 s64 arg";
    let (texts, mut rng) = (
        [problems(Scale::Host, 100), attentions(Scale::Host), weight_only(Scale::Host)].concat(),
        Rng::with_seed(3),
    );
    let pieces: Vec<_> = PIECES.split(' ').chain(["", " ", " wei.shape=scalar ", " dst.shape=2 "]).collect();
    let mut read = 0;
    for _ in 0..4000 {
        let mut text = rng.choice(&texts).unwrap().clone();
        let start = rng.usize(..text.len());
        text.replace_range(start..text.len().min(start + rng.usize(..3)), rng.choice(&pieces).unwrap());
        if let Ok(problem) = text.parse::<Problem>() {
            assert_eq!(problem.to_string().parse::<Problem>().ok(), Some(problem), "{text}");
            read += 1;
        }
    }
    assert!((100..3000).contains(&read), "{read} texts were read");
}
