//! `qfuse devices`.

use qfuse::{Device, DeviceKind, Result};
use serde_json::json;

use super::args::Common;
use super::console::{print, say};

pub fn devices(common: &Common) -> Result<()> {
    let opened = DeviceKind::ALL.iter().flat_map(|&kind| {
        let without_name =
            |error: qfuse::Error| error.to_string().replacen(&format!("device {kind}: "), "", 1);
        let first =
            (kind.to_string(), Device::new(kind).map(|device| device.description()).map_err(without_name));
        let later = (1..).take_while(move |_| kind == DeviceKind::Vulkan).map_while(move |ordinal| {
            Some((format!("{kind}:{ordinal}"), Ok(Device::vulkan(ordinal).ok()?.description())))
        });
        [first].into_iter().chain(later)
    });
    if common.json {
        let entry = |(name, opened): (String, Result<String, String>)| match opened {
            Ok(description) => json!({"name": name, "available": true, "description": description}),
            Err(reason) => json!({"name": name, "available": false, "reason": reason}),
        };
        return print(json!({"devices": opened.map(entry).collect::<Vec<_>>()}));
    }
    for (name, opened) in opened {
        say!("{name:9}  {}", opened.unwrap_or_else(|reason| format!("unavailable: {reason}")))?;
    }
    Ok(())
}
