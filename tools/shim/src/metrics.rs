//! Turns the supervisor's `Stats` into the message that containerd expects for the host's cgroups.

use containerd_shim::protos::protobuf::reflect::{ReflectValueBox, RuntimeFieldType, RuntimeType};
use containerd_shim::protos::protobuf::{MessageDyn, MessageFull};
use containerd_shim::protos::{cgroups::metrics as v1, cgroups_v2::metrics as v2};
use serde_json::Value;

/// Fills each number of a message that `figures` has, by a name that is the same but for case and underscores.
fn fill<M: MessageFull>(figures: &Value) -> M {
    let plain = |name: &str| name.replace('_', "").to_lowercase();
    let (mut message, descriptor) = (M::new(), M::descriptor());
    let numbers =
        figures.as_object().into_iter().flatten().filter_map(|(name, it)| Some((name, it.as_u64()?)));
    for (name, number) in numbers {
        if let Some(field) = descriptor.fields().find(|field| plain(field.name()) == plain(name))
            && matches!(field.runtime_field_type(), RuntimeFieldType::Singular(RuntimeType::U64))
        {
            field.set_singular_field(&mut message, ReflectValueBox::U64(number));
        }
    }
    message
}

pub fn translate(data: &Value) -> Box<dyn MessageDyn> {
    if crate::oom::is_unified() { Box::new(version_2(data)) } else { Box::new(version_1(data)) }
}

fn version_1(data: &Value) -> v1::Metrics {
    let (cpu, memory) = (&data["cpu"], &data["memory"]);
    let mut metrics = v1::Metrics::new();
    metrics.set_pids(fill(&data["pids"]));
    metrics.mut_cpu().set_usage(fill(&cpu["usage"]));
    metrics.mut_cpu().set_throttling(fill(&cpu["throttling"]));
    metrics.set_memory(fill(&memory["raw"]));
    metrics.mut_memory().set_usage(fill(&memory["usage"]));
    metrics
}

fn version_2(data: &Value) -> v2::Metrics {
    let number = |pointer: &str| data.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let mut metrics = v2::Metrics::new();
    metrics.set_pids(fill(&data["pids"]));
    metrics.set_cpu(v2::CPUStat {
        usage_usec: number("/cpu/usage/total") / 1000,
        user_usec: number("/cpu/usage/user") / 1000,
        system_usec: number("/cpu/usage/kernel") / 1000,
        nr_periods: number("/cpu/throttling/periods"),
        nr_throttled: number("/cpu/throttling/throttledPeriods"),
        throttled_usec: number("/cpu/throttling/throttledTime") / 1000,
        ..Default::default()
    });
    metrics.set_memory(v2::MemoryStat {
        usage: number("/memory/usage/usage"),
        usage_limit: number("/memory/usage/limit"),
        max_usage: number("/memory/usage/max"),
        ..fill(&data["memory"]["raw"])
    });
    metrics
}
