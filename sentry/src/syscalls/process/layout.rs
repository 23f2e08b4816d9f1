//! `PR_SET_MM` and `PR_GET_AUXV`: where a process says that its code, heap, arguments and so on are.

use crate::kernel::prelude::*;
use crate::mm::{LOWEST_ADDRESS, MAX_AUXILIARY_ENTRIES, MmLayout};
use abi::raw::prctl::*;
use abi::resource::Resource;
use zerocopy::IntoBytes;

/// The start and end of the code, of the data and of the heap, the stack, and the start and end of the arguments and of
/// the environment.
type Marks = [u64; 11];
/// The option that sets each of them.
const OPTIONS: [u32; 11] = [
    PR_SET_MM_START_CODE,
    PR_SET_MM_END_CODE,
    PR_SET_MM_START_DATA,
    PR_SET_MM_END_DATA,
    PR_SET_MM_START_BRK,
    PR_SET_MM_BRK,
    PR_SET_MM_START_STACK,
    PR_SET_MM_ARG_START,
    PR_SET_MM_ARG_END,
    PR_SET_MM_ENV_START,
    PR_SET_MM_ENV_END,
];

abi::wire_structs! {
    /// `struct prctl_mm_map`
    pub struct MmMap {
        pub marks: [u64; 11],
        pub auxiliary_vector: u64,
        pub auxiliary_size: u32,
        pub executable: i32,
    }
}

fn marks_of(layout: &MmLayout) -> Marks {
    let MmLayout { code, data, heap, stack, arguments: args, environment: env, .. } = layout;
    [
        code.start, code.end, data.start, data.end, heap.start, heap.end, *stack, args.start, args.end,
        env.start, env.end,
    ]
}

fn set_marks(task: &Task, layout: &mut MmLayout, marks: Marks) -> SysResult<()> {
    let [code, data, heap, arguments, environment] = [0, 2, 4, 7, 9].map(|at| marks[at]..marks[at + 1]);
    let is_valid = marks.iter().all(|mark| (LOWEST_ADDRESS..=platform::GUEST_TOP).contains(mark))
        && !code.is_empty()
        && [&data, &heap, &arguments, &environment].iter().all(|range| range.start <= range.end)
        && (heap.end - heap.start) + (data.end - data.start) <= task.limit(Resource::Data).soft;
    if !is_valid {
        return err(EINVAL);
    }
    *layout = MmLayout { code, data, heap, stack: marks[6], arguments, environment, ..layout.clone() };
    Ok(())
}

fn read_vector(task: &Task, address: u64, size: u64) -> SysResult<Arc<[[u64; 2]]>> {
    let mut entries = [[0u64; 2]; MAX_AUXILIARY_ENTRIES];
    task.read_bytes(UserAddr(address), entries.as_mut_bytes().get_mut(..size as usize).or_errno(EINVAL)?)?;
    let given = entries.into_iter().take(MAX_AUXILIARY_ENTRIES - 1).take_while(|[key, _]| *key != 0);
    Ok(given.chain([[0; 2]]).collect())
}

fn refuse_executable() -> SysResult<()> {
    Err(unsupported("changing /proc/self/exe", EINVAL))
}

pub async fn set(task: &Task, option: u32, address: u64, size: u64) -> SysResult<()> {
    let memory = task.memory()?;
    match option {
        PR_SET_MM_MAP_SIZE => return task.write(UserAddr(address).cast(), &(size_of::<MmMap>() as u32)),
        PR_SET_MM_MAP if size != size_of::<MmMap>() as u64 => return err(EINVAL),
        PR_SET_MM_MAP | PR_SET_MM_AUXV => {}
        _ if size != 0 => return err(EINVAL),
        _ => {}
    }
    if option == PR_SET_MM_MAP {
        let map: MmMap = task.read(UserAddr(address).cast())?;
        let read = || read_vector(task, map.auxiliary_vector, map.auxiliary_size.into());
        let vector = (map.auxiliary_size > 0).then(read).transpose()?;
        if map.executable != -1 {
            return refuse_executable();
        }
        let change = |layout: &mut MmLayout| {
            set_marks(task, layout, map.marks)?;
            vector.into_iter().for_each(|vector| layout.auxiliary_vector = vector);
            Ok(())
        };
        return memory.change_layout(change).await;
    }
    task.credentials().require(Caps::SYS_RESOURCE)?;
    match OPTIONS.iter().position(|known| *known == option) {
        Some(index) => {
            let change = |layout: &mut MmLayout| {
                let mut marks = marks_of(layout);
                marks[index] = address;
                set_marks(task, layout, marks)
            };
            memory.change_layout(change).await
        }
        None if option == PR_SET_MM_AUXV => {
            let vector = read_vector(task, address, size)?;
            let change = |layout: &mut MmLayout| {
                layout.auxiliary_vector = vector;
                Ok(())
            };
            memory.change_layout(change).await
        }
        None if option == PR_SET_MM_EXE_FILE => refuse_executable(),
        None => err(EINVAL),
    }
}

/// Returns the whole size, however much there is room for.
pub fn get_auxiliary_vector(task: &Task, out: UserAddr, room: u64) -> SysResult<u64> {
    let vector = task.memory()?.layout().auxiliary_vector;
    let bytes = vector.as_bytes();
    task.write_bytes(out, &bytes[..bytes.len().min(room as usize)]).map(|()| bytes.len() as u64)
}
