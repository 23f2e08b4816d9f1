//! The processor's CPUID information, for /proc/cpuinfo and /sys.

use crate::checkpoint::{self, Deserialize, Serialize};
use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::sync::LazyLock;
use zerocopy::IntoBytes;

/// In a virtual machine each CPUID instruction exits to the hypervisor, so the results are read once, on first use.
pub static PROCESSOR: LazyLock<Processor> = LazyLock::new(Processor::identify);

const EXTENDED: u32 = 0x8000_0000;
const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// A leaf, a subleaf, a register, and Linux's names for its bits from the lowest up. `-` is a bit without a
/// name, or a feature that a guest cannot use.
const FEATURES: [(u32, u32, usize, &str); 9] = [
    (
        1,
        0,
        EDX,
        "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov pat pse36 pn clflush - dts acpi \
        mmx fxsr sse sse2 ss ht tm ia64 pbe",
    ),
    (
        EXTENDED + 1,
        0,
        EDX,
        "- - - - - - - - - - - syscall - - - - - - - mp nx - mmxext - - fxsr_opt pdpe1gb rdtscp \
        - lm 3dnowext 3dnow",
    ),
    (
        1,
        0,
        ECX,
        "pni pclmulqdq dtes64 monitor ds_cpl - smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm - pcid dca \
        sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave - avx f16c rdrand hypervisor",
    ),
    (
        EXTENDED + 1,
        0,
        ECX,
        "lahf_lm cmp_legacy - extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs \
        xop skinit wdt - lwp fma4 tce - nodeid_msr - tbm topoext",
    ),
    (
        7,
        0,
        EBX,
        "fsgsbase tsc_adjust - bmi1 hle avx2 - smep bmi2 erms invpcid rtm cqm - mpx rdt_a avx512f avx512dq \
        rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf avx512er avx512cd sha_ni avx512bw avx512vl",
    ),
    (0xd, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves"),
    (7, 1, EAX, "- - - - avx_vnni avx512_bf16"),
    (
        7,
        0,
        ECX,
        "- avx512vbmi umip - - waitpkg avx512_vbmi2 - gfni vaes vpclmulqdq avx512_vnni avx512_bitalg - \
        avx512_vpopcntdq - la57 - - - - - rdpid - - cldemote - movdiri movdir64b",
    ),
    (
        7,
        0,
        EDX,
        "- - avx512_4vnniw avx512_4fmaps fsrm - - - avx512_vp2intersect - md_clear - - - serialize - \
        tsxldtrk - - - - - - avx512_fp16",
    ),
];

pub struct Processor {
    vendor: String,
    name: String,
    family: u32,
    model: u32,
    stepping: u32,
    highest_leaf: u32,
    flags: String,
    line_size: u32,
    address_bits: [u8; 2],
    megahertz: f64,
    pub caches: Vec<Cache>,
}

pub struct Cache {
    pub level: u32,
    pub kind: &'static str,
    pub line_size: u32,
    pub partitions: u32,
    pub ways: u32,
    pub sets: u32,
}

impl Cache {
    pub fn kibibytes(&self) -> u64 {
        [self.line_size, self.partitions, self.ways, self.sets].map(u64::from).iter().product::<u64>() >> 10
    }
}

fn registers(leaf: u32, subleaf: u32) -> [u32; 4] {
    let CpuidResult { eax, ebx, ecx, edx } = __cpuid_count(leaf, subleaf);
    [eax, ebx, ecx, edx]
}

fn text(words: &[u32]) -> String {
    String::from_utf8_lossy(words.as_bytes()).trim_matches(['\0', ' ']).into()
}

/// Like `registers`, but a leaf that the processor lacks gives zeros.
fn existing_leaves() -> impl Fn(u32, u32) -> [u32; 4] {
    let ([highest, ..], [highest_extended, ..]) = (registers(0, 0), registers(EXTENDED, 0));
    move |leaf, subleaf| match leaf <= highest || (EXTENDED..=highest_extended).contains(&leaf) {
        true => registers(leaf, subleaf),
        false => [0; 4],
    }
}

fn flags() -> Vec<&'static str> {
    let ask = existing_leaves();
    let flags = FEATURES.iter().flat_map(|&(leaf, subleaf, register, names)| {
        let bits = ask(leaf, subleaf)[register];
        names.split(' ').zip(0..).filter(move |(name, bit)| *name != "-" && bits >> bit & 1 != 0)
    });
    flags.map(|(name, _)| name).collect()
}

/// Flags that give a program no instruction to choose, so that it cannot miss them.
const SYSTEM_FLAGS: &str = "vme de pse msr pae mce apic sep mtrr pge mca pat pse36 pn dts acpi ss ht tm pbe mp pdpe1gb \
    dtes64 monitor ds_cpl smx est tm2 cid sdbg xtpr pdcm pcid dca x2apic tsc_deadline_timer hypervisor cmp_legacy extapic \
    cr8_legacy osvw ibs skinit wdt tce nodeid_msr topoext tsc_adjust smep erms invpcid cqm rdt_a smap intel_pt xsaves umip \
    la57 fsrm md_clear";

/// What programs have learnt of the processor, and go on relying on.
#[derive(Serialize, Deserialize)]
pub struct ProcessorRecord {
    /// As /proc/cpuinfo names them.
    flags: Vec<String>,
    /// The size and the offset of each component of the XSAVE area that the host has enabled, by its number.
    xsave: Vec<(u32, u32, u32)>,
}

impl ProcessorRecord {
    pub fn of_host() -> Self {
        let flags = flags().into_iter().filter(|flag| !SYSTEM_FLAGS.split(' ').any(|it| it == *flag));
        Self { flags: flags.map(String::from).collect(), xsave: platform::FpState::components() }
    }

    pub fn check_host(&self) -> checkpoint::Result<()> {
        let host = Self::of_host();
        let missing =
            Vec::from_iter(self.flags.iter().filter(|flag| !host.flags.contains(flag)).map(|it| &**it));
        let cause = match missing.is_empty() {
            false => format!("lacks these features that the snapshot's had: {}", missing.join(" ")),
            // The C library has sized its own save areas by the layout that it found.
            true if self.xsave != host.xsave => {
                "lays out its vector registers otherwise than the snapshot's".into()
            }
            true => return Ok(()),
        };
        Err(checkpoint::Error(format!("this processor {cause}")))
    }
}

impl Processor {
    fn identify() -> Self {
        let ([highest_leaf, b, c, d], ask) = (registers(0, 0), existing_leaves());
        let [signature, sizes, ..] = ask(1, 0);
        let family = signature >> 8 & 0xf;
        // Intel and AMD describe caches in the same way, in different leaves.
        let cache_leaf = if ask(4, 0)[EAX] == 0 { EXTENDED + 0x1d } else { 4 };
        let caches = (0..8).map_while(|index| {
            let [a, b, c, _] = ask(cache_leaf, index);
            Some(Cache {
                kind: ["Data", "Instruction", "Unified"].get((a as usize & 0x1f).checked_sub(1)?)?,
                level: a >> 5 & 7,
                line_size: (b & 0xfff) + 1,
                partitions: (b >> 12 & 0x3ff) + 1,
                ways: (b >> 22) + 1,
                sets: c.saturating_add(1),
            })
        });
        let [physical, virtual_, ..] = ask(EXTENDED + 8, 0)[EAX].to_le_bytes();
        Self {
            vendor: text(&[b, d, c]),
            name: text([2, 3, 4].map(|part| ask(EXTENDED + part, 0)).as_flattened()),
            family: if family == 0xf { family + (signature >> 20 & 0xff) } else { family },
            model: signature >> 4 & 0xf | if family >= 6 { signature >> 12 & 0xf0 } else { 0 },
            stepping: signature & 0xf,
            highest_leaf,
            flags: flags().join(" "),
            line_size: (sizes >> 8 & 0xff) * 8,
            address_bits: [physical, virtual_],
            megahertz: platform::host::counter_megahertz(),
            caches: caches.collect(),
        }
    }

    /// The text of /proc/cpuinfo. The sandbox's CPUs appear as the cores of one package.
    pub fn describe(&self, count: usize) -> String {
        let Self { vendor, name, family, model, stepping, highest_leaf, flags, line_size, megahertz, .. } =
            self;
        let ([physical, virtual_], bogomips) = (self.address_bits, megahertz * 2.0);
        let cache = self.caches.last().map_or(0, Cache::kibibytes);
        let one = |cpu| {
            format!(
                "processor\t: {cpu}\nvendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\n\
                 model name\t: {name}\nstepping\t: {stepping}\ncpu MHz\t\t: {megahertz:.3}\ncache size\t: {cache} KB\n\
                 physical id\t: 0\nsiblings\t: {count}\ncore id\t\t: {cpu}\ncpu cores\t: {count}\napicid\t\t: {cpu}\n\
                 initial apicid\t: {cpu}\nfpu\t\t: yes\nfpu_exception\t: yes\ncpuid level\t: {highest_leaf}\n\
                 wp\t\t: yes\nflags\t\t: {flags}\nbugs\t\t:\nbogomips\t: {bogomips:.2}\nclflush size\t: {line_size}\n\
                 cache_alignment\t: {line_size}\naddress sizes\t: {physical} bits physical, {virtual_} bits virtual\n\
                 power management:\n\n"
            )
        };
        (0..count).map(one).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_agree_with_the_standard_library() {
        let has = |name| PROCESSOR.flags.split(' ').any(|flag| flag == name);
        assert!(has("sse2") && has("lm") && has("syscall"));
        assert_eq!(has("popcnt"), is_x86_feature_detected!("popcnt"));
        assert_eq!(has("bmi2"), is_x86_feature_detected!("bmi2"));
        assert_eq!(has("sha_ni"), is_x86_feature_detected!("sha"));
        assert!(FEATURES.iter().all(|(.., names)| names.split(' ').count() <= 32));
    }
}
