//! Sharing the processor with a host: its thread count, and its oneDNN.

use std::collections::BTreeSet;
use std::fs;

use qfuse::{Device, DeviceKind};

use crate::support::{BLOCK, in_own_process, run_once};

fn loaded_onednns() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let paths =
        maps.lines().filter(|line| line.contains("libdnnl")).filter_map(|line| line.get(line.find('/')?..));
    paths.map(String::from).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn the_hosts_onednn_is_the_one_used() {
    let copy_for_host = |command: &mut std::process::Command| {
        Device::new(DeviceKind::Cpu).unwrap();
        let copy = format!("{}/hosts-libdnnl.so", env!("CARGO_TARGET_TMPDIR"));
        fs::copy(&loaded_onednns()[0], &copy).unwrap();
        command.env("HOSTS_ONEDNN", copy).env_remove("QFUSE_ONEDNN");
    };
    in_own_process(copy_for_host, || {
        let path = fs::canonicalize(std::env::var_os("HOSTS_ONEDNN").unwrap()).unwrap();
        // SAFETY: oneDNN's initialisers ask nothing of the process.
        let _hosts = unsafe { libloading::Library::new(&path) }.unwrap();
        run_once(&Device::new(DeviceKind::Cpu).unwrap(), BLOCK);
        assert_eq!(loaded_onednns(), [path.to_str().unwrap()]);
    });
}

#[test]
fn a_run_uses_as_many_threads_as_it_is_told() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    in_own_process(
        |_| {},
        || {
            // Checking a result starts the reference's own pool.
            run_once(&Device::new(DeviceKind::Reference).unwrap(), BLOCK);
            let before = threads();
            for count in [1, 5] {
                run_once(&Device::cpu_with_threads(count).unwrap(), BLOCK);
                assert_eq!(threads(), before + count - 1, "the caller is one of the {count}");
            }
        },
    );
}
