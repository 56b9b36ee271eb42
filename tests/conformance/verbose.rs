//! `QFUSE_VERBOSE` is read once by a process, so the test runs itself again as a child.

use std::process::Command;

use qfuse::DeviceKind;

use crate::open;
use crate::trial::Trial;

/// Tells the child which device to use.
const CHILD: &str = "QFUSE_CONFORMANCE_CHILD";
const PROBLEM: &str = "conv mb1ic3oc6ih8oh6kh3 u8:s8 add+relu src.zp=9";

fn log_of(device: DeviceKind, level: &str) -> Vec<String> {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "verbose::each_run_logs_a_line_that_replays"])
        .envs([(CHILD, device.name()), ("QFUSE_VERBOSE", level)])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap().lines().map(String::from).collect()
}

#[test]
fn each_run_logs_a_line_that_replays() {
    let trial = Trial::random(PROBLEM).unwrap();
    if let Ok(name) = std::env::var(CHILD) {
        let device = open(name.parse().unwrap());
        return trial.check(&trial.run(&device, &device.prepare(&trial.problem).unwrap()).unwrap()).unwrap();
    }
    for kind in [DeviceKind::Reference, DeviceKind::Cpu] {
        let (lines, prepared) = (log_of(kind, "1"), open(kind).prepare(&trial.problem).unwrap());
        assert_eq!(lines.len(), 2, "a trial is two runs: {lines:?}");
        let (fields, milliseconds) = lines[0].rsplit_once(',').unwrap();
        let expected = format!(
            "qfuse_verbose,exec,{kind},conv,{},forward_inference,src_u8 wei_s8 bia_f32 dst_s8,\
             attr-post-ops:add+relu,{},{PROBLEM}",
            prepared.implementation().replace(',', ";"),
            prepared.config()
        );
        assert_eq!(fields, expected);
        assert!(milliseconds.parse::<f64>().unwrap() > 0.0);
        assert_eq!(log_of(kind, "0"), [""; 0]);
    }
}
