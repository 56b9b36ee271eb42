//! What `verify` and `bench` work on: models, problems, and files of problems.

use std::fs;
use std::path::Path;

use qfuse::{Device, Problem, Result};
use serde_json::json;

use crate::args::{Common, Setup, Subjects};
use crate::console::print;
use crate::model::Model;
use crate::{Status, fail, invalid};

pub enum Subject<'a> {
    Model(Box<Model>),
    /// With the text that it was given as.
    Problem(&'a str, Box<Problem>),
}

/// Gives each subject to `work`, with the device. A failure among several is reported, and the rest still run.
pub fn for_each(
    common: &Common,
    subjects: &Subjects,
    work: impl Fn(&Device, Subject<'_>) -> Result<Status>,
) -> Result<Status> {
    let mut texts = Vec::new();
    for argument in &subjects.arguments {
        match argument.strip_prefix('@') {
            Some(path) => texts.extend(lines(path).map_err(|error| error.context(path))?),
            None => texts.push(argument.clone()),
        }
    }
    if let [text] = &texts[..] {
        // What is wrong with the input is said before anything about devices.
        let subject = read(text, subjects)?;
        return work(&common.open_device()?, subject);
    }
    let (device, mut worst) = (common.open_device()?, Status::Success);
    for text in &texts {
        let outcome = read(text, subjects).and_then(|subject| work(&device, subject));
        if let (Err(error), true) = (&outcome, common.json) {
            print(
                json!({if is_model(text) { "model" } else { "problem" }: text, "error": error.to_string()}),
            )?;
        }
        worst = worst.max(outcome.unwrap_or_else(|error| fail(&error)));
    }
    Ok(worst)
}

fn lines(path: &str) -> Result<Vec<String>> {
    let text = fs::read_to_string(path).map_err(invalid)?;
    let uncommented = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    let lines: Vec<_> = uncommented.map(str::trim).filter(|line| !line.is_empty()).map(Into::into).collect();
    if lines.is_empty() { Err(invalid("it lists no problem")) } else { Ok(lines) }
}

/// A path that leads nowhere is still a model, so that the error is about the missing file.
fn is_model(text: &str) -> bool {
    let looks_like_a_path = !text.contains(' ') && text.contains(['/', '.']);
    looks_like_a_path || text.ends_with(".onnx") || Path::new(text).exists()
}

fn read<'a>(text: &'a str, Subjects { all_configs, setup, .. }: &Subjects) -> Result<Subject<'a>> {
    if is_model(text) {
        if *all_configs {
            return Err(invalid("--all-configs takes a problem, not a model").context(text));
        }
        return Ok(Subject::Model(Box::new(Model::open(Path::new(text), setup)?)));
    }
    let Setup { inputs, dims, float, .. } = setup;
    let for_models =
        [("--inputs", inputs.is_some()), ("--dim", !dims.is_empty()), ("--float", float.is_some())];
    if let Some((option, _)) = for_models.into_iter().find(|&(_, is_given)| is_given) {
        return Err(invalid(format_args!("{option} takes a model, and {text:?} is a problem")));
    }
    Ok(Subject::Problem(text, Box::new(text.parse()?)))
}
