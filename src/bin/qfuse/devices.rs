//! `qfuse devices`.

use qfuse::{Device, DeviceKind, Result};
use serde_json::json;

use super::args::Common;
use super::console::{print, say};

pub fn devices(common: &Common) -> Result<()> {
    let opened = DeviceKind::ALL.iter().map(|&kind| {
        let without_name =
            |error: qfuse::Error| error.to_string().replacen(&format!("device {kind}: "), "", 1);
        (kind, Device::new(kind).map(|device| device.description()).map_err(without_name))
    });
    if common.json {
        let entry = |(kind, opened): (DeviceKind, Result<String, String>)| match opened {
            Ok(description) => json!({"name": kind.name(), "available": true, "description": description}),
            Err(reason) => json!({"name": kind.name(), "available": false, "reason": reason}),
        };
        return print(json!({"devices": opened.map(entry).collect::<Vec<_>>()}));
    }
    for (kind, opened) in opened {
        say!("{kind:9}  {}", opened.unwrap_or_else(|reason| format!("unavailable: {reason}")))?;
    }
    Ok(())
}
