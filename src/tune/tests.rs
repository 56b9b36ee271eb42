//! The search and the cache, on a device whose times are scripted.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::search::Search;
use super::*;
use crate::backend::reference::{Behavior, Launch, Scripted};
use crate::graph::{Builder, Graph};
use crate::op::Op;
use crate::plan::{Options, Plan, Runner, Step, chosen_config};
use crate::{Bounds, Config, DType, Device, Problem, Result, Tensor, TensorDesc};

const LAYER: &str = "linear 2x8:8x4 s8:s8 add+relu";

/// Every kernel is fastest at x = 2 and y = 1, which the ranking does not know.
fn bowl(&Launch { knobs: [x, y], .. }: &Launch) -> Behavior {
    Behavior::Takes((100 + 10 * (x.abs_diff(2) + y.abs_diff(1))).into())
}

fn device_in(folder: impl AsRef<Path>, backend: &Scripted) -> Device {
    Device::of_test(backend.clone()).with_tuning_folder(folder)
}

fn scratch() -> TempDir {
    TempDir::new().unwrap()
}

/// A tuner whose budget is long enough to try everything, however slow the machine is.
fn unlimited() -> Tuner<'static> {
    Tuner { budget: Some(Duration::from_secs(3600)), ..Tuner::default() }
}

fn tune(tuner: &Tuner<'_>, device: &Device, text: &str) -> Result<Tuning> {
    tuner.tune(std::slice::from_ref(device), Workload::Problem(&text.parse()?))
}

fn knobs(config: &Config) -> [u32; 2] {
    ["x", "y"].map(|name| config.knob(name).unwrap())
}

fn prepared_knobs(device: &Device, text: &str) -> Result<[u32; 2]> {
    Ok(knobs(device.prepare(&text.parse()?)?.config()))
}

fn trials(tuning: &Tuning) -> &[Trial] {
    tuning.selected().0.trials.values().next().unwrap()
}

fn files(folder: &TempDir) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Twice a product and a softmax.
fn network(rows: usize) -> Result<Graph> {
    let mut builder = Builder::new();
    let mut x = builder.input("x", DType::F32, &[rows, 4])?;
    for seed in 0..2 {
        let weights = builder.constant(Tensor::random(TensorDesc::new(DType::F32, &[4, 4])?, seed)?)?;
        let product = builder.matmul(x, weights, None)?;
        x = builder.softmax(product, 1)?;
    }
    builder.output("y", x)?;
    builder.finish()
}

fn planned_knobs(device: &Device, graph: &Graph, bounds: Bounds) -> Result<Vec<[u32; 2]>> {
    let plan = Plan::new(device, graph, &Options { bounds, ..Options::default() })?;
    Ok(plan.steps().iter().map(Step::config).map(knobs).collect())
}

#[test]
fn the_fastest_is_found_and_then_used_unasked() -> Result<()> {
    let (folder, backend) = (scratch(), Scripted::new(bowl));
    let device = device_in(&folder, &backend);
    assert_eq!(prepared_knobs(&device, LAYER)?, [0, 0]);

    let first = tune(&unlimited(), &device, LAYER)?;
    let (winner, timing) = first.selected();
    assert_eq!((winner.fused, timing.untuned_us, timing.us), (true, Some(130.0), 100.0));
    let times: Vec<_> = trials(&first).iter().map(Trial::time).collect();
    assert_eq!(times, [100.0, 110.0, 110.0, 110.0, 120.0, 120.0, 120.0, 130.0, 130.0]);
    assert_eq!(prepared_knobs(&device, LAYER)?, [2, 1]);
    assert_eq!(prepared_knobs(&device, &format!("{LAYER} dst.scale=0.5"))?, [2, 1]);
    assert_eq!(prepared_knobs(&device, "linear 3x8:8x4 s8:s8 add+relu")?, [0, 0]);
    assert_eq!(prepared_knobs(&device.clone().untuned(), LAYER)?, [0, 0]);

    let timings = backend.clock.lock().unwrap().timings;
    let second = tune(&unlimited(), &device_in(&folder, &backend), LAYER)?;
    assert_eq!((second.measured(), backend.clock.lock().unwrap().timings), (0, timings));
    assert_eq!(trials(&second), trials(&first));
    assert_eq!(tune(&Tuner { again: true, ..unlimited() }, &device, LAYER)?.measured(), first.measured());
    Ok(())
}

#[test]
fn a_kernel_that_spills_is_a_last_resort() -> Result<()> {
    let script = |launch: &Launch| {
        if matches!(launch.knobs, [0, 0 | 1] | [2, 1]) { Behavior::Spills } else { bowl(launch) }
    };
    let folder = scratch();
    let device = device_in(&folder, &Scripted::new(script));
    assert_eq!(prepared_knobs(&device, LAYER)?, [0, 2]);
    assert_eq!(planned_knobs(&device, &network(2)?, Bounds::default())?, [[0, 2]; 4]);
    let tuning = tune(&unlimited(), &device, LAYER)?;
    assert_eq!((tuning.selected().1.untuned_us, tuning.selected().1.us), (Some(130.0), 110.0));

    let folder = scratch();
    let cramped = device_in(&folder, &Scripted::new(|_| Behavior::Spills));
    tune(&unlimited(), &cramped, LAYER)?;
    assert_eq!(prepared_knobs(&cramped, LAYER)?, [0, 0]);
    Ok(())
}

#[test]
fn wrong_and_failing_candidates_are_reported_and_never_chosen() -> Result<()> {
    let script = |launch: &Launch| match launch.knobs {
        [0, 0] | [2, 1] => Behavior::Miscalculates,
        [1, 1] => Behavior::FailsToCompile,
        [2, 0] => Behavior::FailsToRun,
        _ => bowl(launch),
    };
    let folder = scratch();
    let device = device_in(&folder, &Scripted::new(script));
    let tuning = tune(&unlimited(), &device, "linear 2x8:8x4 s8:f32")?;
    assert_eq!(prepared_knobs(&device, "linear 2x8:8x4 s8:f32")?, [2, 2]);
    let error = |setting| trials(&tuning).iter().find(|trial| knobs(&trial.config) == setting)?.error.clone();
    for (setting, cause) in
        [([0, 0], "wrong result"), ([2, 1], "wrong result"), ([1, 1], "compile"), ([2, 0], "launch")]
    {
        assert!(
            error(setting).is_some_and(|error| error.contains(cause)),
            "{setting:?}: {:?}",
            error(setting)
        );
    }

    // The untuned plan is the faster, but wrong.
    unlimited().tune(std::slice::from_ref(&device), Workload::Graph(&network(2)?))?;
    assert_eq!(planned_knobs(&device, &network(2)?, Bounds::default())?, [[2, 2]; 4]);

    let hopeless = Device::of_test(Scripted::new(|_| Behavior::Miscalculates));
    let error = tune(&unlimited(), &hopeless, LAYER).unwrap_err().to_string();
    assert!(error.contains("no configuration works: wrong result"), "{error}");
    Ok(())
}

#[test]
fn an_untuned_choice_that_does_not_run_is_tuned_away() -> Result<()> {
    let script =
        |launch: &Launch| if launch.knobs == [0, 0] { Behavior::FailsToCompile } else { bowl(launch) };
    let folder = scratch();
    let device = device_in(&folder, &Scripted::new(script));
    assert!(prepared_knobs(&device, LAYER).is_err());
    tune(&unlimited(), &device, LAYER)?;
    assert_eq!(prepared_knobs(&device, LAYER)?, [2, 1]);
    Ok(())
}

#[test]
fn the_budget_ends_the_search_and_a_longer_one_resumes_it() -> Result<()> {
    let folder = scratch();
    let mut backend = Scripted { values: &[0, 1, 2, 3, 4, 5], ..Scripted::new(bowl) };
    let within =
        |milliseconds| Tuner { budget: Some(Duration::from_millis(milliseconds)), ..Tuner::default() };
    let none = tune(&within(0), &device_in(&folder, &backend), LAYER)?;
    assert!(matches!(trials(&none), [Trial { rank: 0, checked: true, .. }]));

    backend.compile_time = Duration::from_millis(50);
    let two_threads = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let some = two_threads.install(|| tune(&within(400), &device_in(&folder, &backend), LAYER))?;
    assert!(trials(&some).len() <= 1 + 2 * 400 / 50, "{}", trials(&some).len());

    backend.compile_time = Duration::ZERO;
    let all = tune(&unlimited(), &device_in(&folder, &backend), LAYER)?;
    assert_eq!((trials(&all).len(), all.measured()), (36, 36 - trials(&some).len() + 1));
    assert_eq!(tune(&within(400), &device_in(&folder, &backend), LAYER)?.measured(), 0);
    Ok(())
}

#[test]
fn the_search_follows_the_times_far_down_the_ranking() -> Result<()> {
    let backend = Scripted { values: &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], ..Scripted::new(bowl) };
    let ranked = Device::of_test(backend).configurations(&LAYER.parse()?, &Bounds::default())?;
    let mut search = Search::new(ranked, Vec::new());
    for _ in 0..30 {
        let trial = search.propose().unwrap();
        let [x, y] = knobs(&trial.config);
        let us = 100 + 10 * (x.abs_diff(7) + y.abs_diff(1));
        search.trials.push(Trial { us: Some(us.into()), checked: true, ..trial });
    }
    assert_eq!(search.best().unwrap().rank, 71);
    Ok(())
}

#[test]
fn transfers_decide_between_devices() -> Result<()> {
    let near = Device::of_test(Scripted {
        hardware: "near",
        microseconds_a_copy: 1,
        ..Scripted::new(|_| Behavior::Takes(500))
    });
    // Two inputs and a result are copied.
    for (microseconds_a_copy, winner, total_us) in [(100, "far", 400.0), (200, "near", 503.0)] {
        let far = Device::of_test(Scripted { hardware: "far", microseconds_a_copy, ..Scripted::new(bowl) });
        let tuning = unlimited().tune(&[far, near.clone()], Workload::Problem(&LAYER.parse()?))?;
        let (selected, timing) = tuning.selected();
        assert_eq!((selected.device.description().as_str(), timing.total_us()), (winner, total_us));
        assert_eq!((tuning.candidates().len(), tuning.samples_per_second(timing)), (4, 2e6 / total_us));
    }
    Ok(())
}

#[test]
fn unfused_is_selected_where_it_is_faster() -> Result<()> {
    let script =
        |launch: &Launch| Behavior::Takes(if launch.problems[0].post_ops().len() > 1 { 500 } else { 10 });
    let (folder, problem): (_, Problem) = (scratch(), LAYER.parse()?);
    let device = device_in(&folder, &Scripted::new(script));
    let preferred =
        || Workload::Problem(&problem).preferred(&device, &Options::default()).map(|(_, fused)| fused);
    assert_eq!(preferred(), None);
    let tuning = tune(&unlimited(), &device, LAYER)?;
    assert_eq!((tuning.selected().0.fused, tuning.selected().1.us, preferred()), (false, 40.0, Some(false)));
    Ok(())
}

#[test]
fn the_aim_decides_among_batch_sizes() -> Result<()> {
    let device = Device::of_test(Scripted::new(|launch| {
        Behavior::Takes(100 + launch.problems[0].dst().dims()[0] as u64)
    }));
    let at = |rows| unlimited().tune(std::slice::from_ref(&device), Workload::Graph(&network(rows)?));
    let tunings = [at(2)?, at(1)?, at(3)?];
    assert_eq!([Aim::Latency, Aim::Throughput].map(|aim| aim.select(&tunings)), [Some(1), Some(2)]);
    Ok(())
}

#[test]
fn a_runner_up_that_suits_its_neighbours_replaces_the_winner() -> Result<()> {
    let script = |launch: &Launch| match (launch.problems[0].op(), launch.knobs, launch.follows_another) {
        (Op::MatMul(_), [2, 1] | [1, 1] | [2, 0], true) => Behavior::Takes(150),
        _ => bowl(launch),
    };
    let (folder, graph) = (scratch(), network(2)?);
    let device = device_in(&folder, &Scripted::new(script));
    let tuning = unlimited().tune(std::slice::from_ref(&device), Workload::Graph(&graph))?;
    let expected = [[2, 2], [2, 1], [2, 2], [2, 1]];
    assert_eq!((tuning.selected().1.untuned_us, tuning.selected().1.us), (Some(520.0), 420.0));
    assert_eq!(planned_knobs(&device, &graph, Bounds::default())?, expected);
    assert_eq!(unlimited().tune(std::slice::from_ref(&device), Workload::Graph(&graph))?.measured(), 0);

    let device = device.untuned();
    assert_eq!(planned_knobs(&device, &graph, Bounds::default())?, [[0, 0]; 4]);
    assert_eq!(planned_knobs(&device, &graph, tuning.replay().bounds())?, expected);
    let error = planned_knobs(&device, &network(3)?, tuning.replay().bounds()).unwrap_err().to_string();
    assert!(error.contains("the schedule has no step `linear 3x4:4x4"), "{error}");
    Ok(())
}

#[test]
fn steps_stay_joined_only_if_that_is_faster() -> Result<()> {
    let pays: fn(&Launch) -> Behavior = bowl;
    let costs = |launch: &Launch| if launch.problems.len() > 1 { Behavior::Takes(300) } else { bowl(launch) };
    for (script, steps) in [(pays, 2), (costs, 4)] {
        let (folder, graph) = (scratch(), network(2)?);
        let device = device_in(&folder, &Scripted { longest_sequence: 2, ..Scripted::new(script) });
        unlimited().tune(std::slice::from_ref(&device), Workload::Graph(&graph))?;
        let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
        assert_eq!(runner.plan().steps().len(), steps);
        assert!(runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?.is_empty());
    }
    Ok(())
}

#[test]
fn results_hold_only_for_what_they_were_measured_with() -> Result<()> {
    let (folder, shipped, backend) = (scratch(), scratch(), Scripted::new(bowl));
    tune(&unlimited(), &device_in(&folder, &backend), LAYER)?;
    for file in files(&folder) {
        fs::copy(&file, shipped.path().join(file.file_name().unwrap())).unwrap();
    }
    let chosen = |other| prepared_knobs(&device_in(&shipped, &other), LAYER);
    assert_eq!(chosen(backend.clone())?, [2, 1]);
    assert_eq!(chosen(Scripted { compiler: None, ..backend.clone() })?, [2, 1]);
    assert_eq!(chosen(Scripted { compiler: Some("2.0"), ..backend.clone() })?, [0, 0]);
    assert_eq!(chosen(Scripted { hardware: "other hardware", ..backend.clone() })?, [0, 0]);
    assert_eq!(chosen(Scripted { revisions: &[("scripted", 2)], ..backend.clone() })?, [0, 0]);
    assert_eq!(chosen(Scripted { revisions: &[("scripted", 1), ("other", 2)], ..backend.clone() })?, [2, 1]);
    assert_eq!(chosen(Scripted { values: &[0, 1], ..backend.clone() })?, [0, 0]);

    let (device, bounds) = (device_in(&folder, &backend), Bounds::default().knob("x", 0..=1));
    tune(
        &Tuner { options: Options { bounds: bounds.clone(), ..Options::default() }, ..unlimited() },
        &device,
        LAYER,
    )?;
    assert_eq!(knobs(&chosen_config(&device, &LAYER.parse()?, &bounds)?), [1, 1]);
    assert_eq!(prepared_knobs(&device, LAYER)?, [2, 1]);
    Ok(())
}

#[test]
fn only_a_changed_template_is_measured_again() -> Result<()> {
    let folder = scratch();
    let measured = |revisions| {
        let device = device_in(&folder, &Scripted { revisions, ..Scripted::new(bowl) });
        unlimited().tune(&[device], Workload::Graph(&network(2)?)).map(|tuning| tuning.measured())
    };
    let afresh = measured(&[])?;
    assert_eq!(measured(&[("scripted", 1), ("other", 2)])?, 0);
    assert_eq!(measured(&[("scripted", 2), ("other", 2)])?, afresh);
    assert_eq!(measured(&[("scripted", 2), ("other", 3)])?, 0);
    Ok(())
}

#[test]
fn a_damaged_or_half_written_file_is_a_miss_and_spares_the_rest() -> Result<()> {
    let (folder, other) = (scratch(), "relu 4 f32");
    let device = device_in(&folder, &Scripted::new(bowl));
    tune(&unlimited(), &device, LAYER)?;
    let own = files(&folder);
    tune(&unlimited(), &device, other)?;
    let damages: [fn(String) -> String; 4] = [
        |_| String::new(),
        |text| text[..text.len() / 2].into(),
        |text| text.replace("\"format\": 1", "\"format\": 2"),
        |text| text.replace("\"result\"", "\"rubbish\""),
    ];
    for damage in damages {
        for file in &own {
            fs::write(file, damage(fs::read_to_string(file).unwrap())).unwrap();
        }
        fs::write(folder.path().join(".tmpKilled"), "{\"key\": {").unwrap();
        assert_eq!((prepared_knobs(&device, LAYER)?, prepared_knobs(&device, other)?), ([0, 0], [2, 1]));
        tune(&unlimited(), &device, LAYER)?;
        assert_eq!(prepared_knobs(&device, LAYER)?, [2, 1]);
    }
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_written_stops_nothing() -> Result<()> {
    // Permissions do not stop every user, but a file in the folder's place does.
    let file = tempfile::NamedTempFile::new().unwrap();
    let tuning = tune(&unlimited(), &device_in(file.path(), &Scripted::new(bowl)), LAYER)?;
    assert_eq!(knobs(&tuning.selected().1.steps[0].config), [2, 1]);
    assert!(tuning.unsaved().is_some_and(|cause| cause.to_string().contains(file.path().to_str().unwrap())));
    Ok(())
}

#[test]
#[allow(deprecated)]
fn the_plot_has_a_mark_for_each_trial() -> Result<()> {
    let script = |launch: &Launch| if launch.knobs == [1, 0] { Behavior::FailsToRun } else { bowl(launch) };
    let svg = tune(&unlimited(), &Device::of_test(Scripted::new(script)), LAYER)?.plot();
    assert_eq!((svg.matches("<circle").count(), svg.matches("</title></path>").count()), (8, 1));
    let ringed: Vec<_> = svg.lines().filter(|line| line.contains("stroke=\"black\"")).collect();
    assert!(matches!(ringed[..], [line] if line.contains("100.00 us: scripted x=2 y=1")), "{svg}");
    Ok(())
}
