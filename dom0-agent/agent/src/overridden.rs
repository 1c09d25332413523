//! Settings of the file that do not apply, because a command or a flag has set them too.

use serde_json::Value;
use xfilter_config::describe;
use xfilter_model::{Mode, Policy};

use crate::Vm;

/// The names and values of those that a file sets, and `in_force` has otherwise. The file gives
/// `policy`, from a default mode.
fn overridden(policy: impl Fn(Mode) -> Policy, in_force: &Policy) -> Vec<(String, Value, Value)> {
    let file = describe(&policy(Mode::Enforce));
    let sets_mode = file["mode"] == describe(&policy(Mode::Observe))["mode"];
    let (default, in_force) = (describe(&Policy::new(Mode::Enforce)), describe(in_force));
    let mut found = Vec::new();
    let mut compare = |name: String, [file, default, in_force]: [&Value; 3]| {
        // Lists add up.
        let is_set = if name == "mode" { sets_mode } else { file != default && !file.is_array() };
        if is_set && file != in_force {
            found.push((name, file.clone(), in_force.clone()));
        }
    };
    for (name, value) in file.as_object().into_iter().flatten() {
        let all = [value, &default[name], &in_force[name]];
        match value.as_object() {
            Some(keys) => {
                keys.keys().for_each(|key| compare(format!("{name}.{key}"), all.map(|it| &it[key])))
            }
            None => compare(name.clone(), all),
        }
    }
    found
}

pub fn of_vm(vm: &Vm) -> impl Iterator<Item = String> {
    let describe = |(name, file, in_force): (String, Value, Value)| {
        let vm_name = &vm.id.name;
        let (cause, undo) = match name == "mode" && !vm.settings().contains_key("mode") {
            true => ("--mode", format!("xfilter vm protect {vm_name}")),
            false => ("a command", format!("xfilter vm unset {vm_name} {name}")),
        };
        format!(
            "{vm_name}: {name} stays {in_force}, which {cause} has set, and not the file's {file}; undo that with: {undo}"
        )
    };
    overridden(|mode| vm.configured(mode), &vm.policy()).into_iter().map(describe)
}

/// These are the host's policy without the agent's flags, and with them.
pub fn by_flags(file: &Policy, in_force: &Policy) -> Vec<String> {
    let describe = |(name, file, in_force)| {
        format!(
            "{name} stays {in_force}, which the agent's --{name} has set, and not the file's {file}"
        )
    };
    overridden(|_| file.clone(), in_force).into_iter().map(describe).collect()
}
