//! QEMU's monitor, however it is reached.

use serde_json::{Value, json};
use xfilter_inspector::printable;

use crate::Error;

pub trait Monitor {
    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error>;

    /// QMP has no commands for the memory map and the registers; the human monitor does.
    fn human(&mut self, command: &str) -> Result<String, Error> {
        let reply = self.execute("human-monitor-command", &json!({"command-line": command}))?;
        Ok(reply.as_str().unwrap_or_default().to_owned())
    }
}

/// A command's result, from its reply.
pub fn outcome(mut reply: Value, command: &str) -> Result<Value, Error> {
    if let Some(result) = reply.get_mut("return") {
        return Ok(result.take());
    }
    let description = reply["error"]["desc"].as_str().unwrap_or(command);
    Err(Error::Monitor(printable(description.as_bytes())))
}
