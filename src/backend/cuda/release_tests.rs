//! What version 0.1.0 stored for CUDA still opens, and each template's revision follows its machine code.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::resize_tests::Offline;
use super::revisions::REVISIONS;
use super::runtime::{Nvrtc, Version};
use super::tests::{H100, kernels};
use crate::backend::{Bounds, Config, Device, DeviceKind};
use crate::error::Result;
use crate::onnx;
use crate::plan::{Options, Plan, Step, chosen_config};
use crate::tune::Replay;

const RELEASED: &str = "tests/released";
const MACHINE_CODE: &str = "src/backend/cuda/machine_code.txt";

fn h100() -> Device {
    Device::of_test(Offline(H100, Default::default())).posing_as(DeviceKind::Cuda)
}

/// Each step of the schedule is one of the plan's, in the stored configuration.
fn replays(model: &str, schedule: &str) -> Result<()> {
    let path = Path::new(RELEASED).join(schedule);
    let graph =
        onnx::load(model, &onnx::Options { dims: [("batch".into(), 8)].into(), ..Default::default() })?;
    let plan =
        Plan::new(&h100(), &graph, &Options { bounds: Replay::open(&path)?.bounds(), ..Options::default() })?;

    let file: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let used: Vec<_> = plan.steps().iter().map(Step::config).collect();
    for step in file["steps"].as_array().unwrap() {
        let stored: Config = serde_json::from_value(step["config"].clone()).unwrap();
        assert!(used.contains(&&stored), "no step runs as {step}");
    }
    Ok(())
}

#[test]
fn a_released_schedule_replays() -> Result<()> {
    replays("assets/digits.onnx", "cuda/digits.json")
}

#[test]
fn a_released_schedule_with_dynamic_quantization_replays() -> Result<()> {
    replays("tests/released/dynamic.onnx", "cuda/dynamic.json")
}

#[test]
fn a_released_tile_of_keys_still_serves_an_8_bit_attention() -> Result<()> {
    let problem =
        "attention 2x170x64:2x64x170:2x170x64 s8 probabilities=requantize:u8:0.004:0 key.layout=acb";
    for (stored, whole) in [(16, 32), (176, 192)] {
        let (_, source, _) =
            kernels(&format!("{problem} | attention keys={stored} warps=4"), &H100)?.swap_remove(0);
        assert!(source.contains(&format!(" KEYS = {whole};")), "{source}");
    }
    Ok(())
}

#[test]
fn released_tuning_results_are_found() -> Result<()> {
    let problem = "linear 64x128:128x64 s8:s8 mul:0 dst.zp=0".parse()?;
    let tuned = h100().with_tuning_folder(Path::new(RELEASED).join("cuda/tuning"));
    for bounds in [Bounds::default(), Bounds::default().template("wgmma").knob("teams", 1..=1)] {
        let untuned = chosen_config(&h100(), &problem, &bounds)?;
        assert_ne!(chosen_config(&tuned, &problem, &bounds)?, untuned, "{bounds:?}");
    }
    Ok(())
}

/// The executable sections of a cubin. The others hold the names of symbols, which a renaming changes.
fn instructions(cubin: &[u8]) -> Vec<u8> {
    let file = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(cubin).unwrap();
    let is_code =
        |section: &elf::section::SectionHeader| section.sh_flags & u64::from(elf::abi::SHF_EXECINSTR) != 0;
    let code = file.section_headers().unwrap().iter().filter(is_code);
    code.flat_map(|section| file.section_data(&section).unwrap().0).copied().collect()
}

/// With `QFUSE_RECORD_MACHINE_CODE` set, it rewrites the record instead.
#[test]
#[ignore = "needs NVRTC 13.0.88"]
fn machine_code_matches_the_revisions() -> Result<()> {
    let recorded = std::fs::read_to_string(MACHINE_CODE).unwrap();
    let (comments, lines): (Vec<_>, Vec<_>) = recorded.lines().partition(|line| line.starts_with('#'));
    let revisions: HashMap<_, _> = REVISIONS.iter().copied().collect();
    let nvrtc = Nvrtc::find(H100.architecture, Version(i32::MAX, 0))?;
    let compile = |line: &&str| {
        let probe = line.splitn(3, ' ').last().unwrap();
        let (config, source, _) = kernels(probe, &H100)?.swap_remove(0);
        let digest = Sha256::digest(instructions(&nvrtc.compile(&source, H100.architecture)?.cubin));
        let problem = probe.split('|').next().unwrap().trim();
        let line = format!("{} {digest:.16x} {problem} | {config}", revisions[config.template()]);
        Ok((config.template().to_owned(), line))
    };
    let (templates, current): (BTreeSet<_>, Vec<_>) = lines.par_iter().map(compile).collect::<Result<_>>()?;
    assert_eq!(templates.len(), REVISIONS.len(), "each template needs a kernel in {MACHINE_CODE}");
    if std::env::var_os("QFUSE_RECORD_MACHINE_CODE").is_some() {
        std::fs::write(MACHINE_CODE, format!("{}\n{}\n", comments.join("\n"), current.join("\n"))).unwrap();
        return Ok(());
    }
    let revision_and_digest = |line: &str| line.split(' ').take(2).collect::<Vec<_>>().join(" ");
    let changed =
        lines.iter().zip(&current).filter(|(old, new)| revision_and_digest(old) != revision_and_digest(new));
    let changed: Vec<_> = changed.map(|(_, new)| new.as_str()).collect();
    assert!(
        changed.is_empty(),
        "These kernels have changed. Raise their revisions in revisions.rs if their speed may have changed too, \
         then run this test with QFUSE_RECORD_MACHINE_CODE=1.\n{}",
        changed.join("\n")
    );
    Ok(())
}
