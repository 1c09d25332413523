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

/// A command's result, unless the message is an event.
pub fn outcome(mut message: Value, command: &str) -> Option<Result<Value, Error>> {
    if let Some(result) = message.get_mut("return") {
        return Some(Ok(result.take()));
    }
    let description = message.get("error")?["desc"].as_str().unwrap_or(command);
    Some(Err(Error::Monitor(printable(description.as_bytes()))))
}
