//! Turns instructions into the stages that a target needs. It fetches their images, and runs nothing, so whatever is wrong with
//! a Dockerfile is found before its first step.

mod copy;
mod run;
mod scope;
pub mod step;

use super::dockerfile::words::Variables;
use super::dockerfile::{self, Instruction};
use crate::image::Image;
use anyhow::{Context, Result, bail, ensure};
use scope::Scope;
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use step::{Action, Origin, Step};

/// Planning recurses for each stage that another needs.
const MAX_STAGES: usize = 256;
const PLATFORM_ARGUMENTS: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

pub enum Base {
    Scratch,
    /// With its whole configuration.
    Image(Box<Image>, Value),
    Stage(usize),
}

pub struct Stage {
    pub base: Base,
    /// Its `FROM`. `None` for an image that is only copied from.
    pub from_line: Option<String>,
    pub steps: Vec<Step>,
    /// As it is after the last step.
    pub scope: Scope,
}

pub struct Plan {
    /// Each comes after those that it needs, so the target is last.
    pub stages: Vec<Stage>,
    /// The names that an `ARG` has declared.
    pub declared: HashSet<String>,
}

/// A stage as the Dockerfile has it.
struct Section<'a> {
    from: &'a Instruction,
    image: &'a str,
    name: Option<String>,
    body: &'a [Instruction],
}

struct Planner<'a> {
    sections: &'a [Section<'a>],
    given: &'a Variables,
    /// What the `ARG`s before the first `FROM` have set.
    global: Scope,
    fetch: &'a dyn Fn(&str) -> Result<Image>,
    plan: Plan,
    /// The stage of each section that has been reached. `None` while it is being planned.
    planned: HashMap<usize, Option<usize>>,
    images: HashMap<String, usize>,
}

/// Marks an error that has its line, so that the stages which led there add none.
#[derive(Debug)]
struct Line(usize);

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "line {}", self.0)
    }
}

fn at<T>(instruction: &Instruction, result: Result<T>) -> Result<T> {
    result.map_err(|error| if error.is::<Line>() { error } else { error.context(Line(instruction.line)) })
}

impl<'a> Section<'a> {
    fn new(from: &'a Instruction, body: &'a [Instruction], earlier: &[Self]) -> Result<Self> {
        ensure!(earlier.len() < MAX_STAGES, "there are more than {MAX_STAGES} stages");
        let (image, name) = match from.arguments.split_whitespace().collect::<Vec<_>>()[..] {
            [image] => (image, None),
            [image, word, name] if word.eq_ignore_ascii_case("as") => {
                (image, Some(name.to_ascii_lowercase()))
            }
            _ => bail!("FROM needs an image, which AS and a name may follow"),
        };
        if let Some(name) = &name {
            let is_valid = name.starts_with(|it: char| it.is_ascii_lowercase())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
            ensure!(is_valid, "{name} is not a name for a stage");
            ensure!(earlier.iter().all(|it| it.name.as_ref() != Some(name)), "two stages are called {name}");
        }
        Ok(Self { from, image, name, body })
    }
}

fn position(sections: &[Section], name: &str) -> Option<usize> {
    sections
        .iter()
        .position(|section| section.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
}

/// `given` has the values of `--build-arg`.
pub fn plan(
    instructions: &[Instruction],
    given: &Variables,
    target: Option<&str>,
    fetch: &dyn Fn(&str) -> Result<Image>,
) -> Result<Plan> {
    let (mut global, mut declared, mut sections) = (Scope::default(), HashSet::new(), Vec::new());
    for (side, (name, value)) in
        ["BUILD", "TARGET"].into_iter().flat_map(|side| PLATFORM_ARGUMENTS.map(|it| (side, it)))
    {
        let name = format!("{side}{name}");
        global.variables.set(&name, given.get(&name).unwrap_or(value));
    }
    for chunk in instructions.chunk_by(|_, next| next.keyword != "FROM") {
        if chunk[0].keyword == "FROM" {
            sections.push(at(&chunk[0], Section::new(&chunk[0], &chunk[1..], &sections))?);
            continue;
        }
        for instruction in chunk {
            ensure!(instruction.keyword == "ARG", "line {}: only ARG can come before FROM", instruction.line);
            declared.extend(at(instruction, global.declare(instruction, given, &Variables::default()))?);
        }
    }
    let target = match target {
        Some(name) => position(&sections, name).with_context(|| format!("there is no stage {name}"))?,
        None => sections.len().checked_sub(1).context("it has no FROM")?,
    };
    let plan = Plan { stages: Vec::new(), declared };
    let mut planner = Planner {
        sections: &sections,
        given,
        global,
        fetch,
        plan,
        planned: HashMap::new(),
        images: HashMap::new(),
    };
    planner.section(target)?;
    Ok(planner.plan)
}

impl Planner<'_> {
    fn add(&mut self, stage: Stage) -> usize {
        self.plan.stages.push(stage);
        self.plan.stages.len() - 1
    }

    /// The stage that is just this image.
    fn image(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.images.get(name) {
            return Ok(*index);
        }
        let (scope, base) = if name == "scratch" {
            (self.global.of_image(&Value::Null)?, Base::Scratch)
        } else {
            let image = (self.fetch)(name)?;
            let configuration = serde_json::from_slice(&image.raw_config()?)?;
            (self.global.of_image(&configuration)?, Base::Image(image.into(), configuration))
        };
        let index = self.add(Stage { base, from_line: None, steps: Vec::new(), scope });
        self.images.insert(name.into(), index);
        Ok(index)
    }

    /// What `--from` names: a stage, by its name or its number, or else an image.
    fn find(&mut self, name: &str) -> Result<Origin> {
        ensure!(!name.is_empty(), "from is empty");
        let number = name.parse::<usize>().ok();
        ensure!(number.is_none_or(|number| number < self.sections.len()), "there is no stage {name}");
        match number.or_else(|| position(self.sections, name)) {
            Some(section) => self.section(section),
            None => self.image(name),
        }
        .map(Origin::Stage)
    }

    fn base(&mut self, index: usize) -> Result<usize> {
        let Section { from, image, .. } = self.sections[index];
        let platform = self.global.flag(from, "platform")?.unwrap_or_default();
        let architecture = platform.trim_start_matches("linux").trim_start_matches('/').split('/').next();
        ensure!(
            matches!(architecture, Some("" | "amd64" | "x86_64")),
            "--platform={platform} is not supported: only linux/amd64 is"
        );
        let name = self.global.expand(from, image)?;
        ensure!(!name.is_empty(), "{image} is empty");
        match position(&self.sections[..index], &name) {
            Some(section) => self.section(section),
            None => self.image(&name),
        }
    }

    fn section(&mut self, index: usize) -> Result<usize> {
        if let Some(known) = self.planned.get(&index) {
            return known.context("the stages need each other");
        }
        self.planned.insert(index, None);
        let Section { from, body, .. } = self.sections[index];
        let base = at(from, self.base(index))?;
        let (mut scope, mut steps) = (self.plan.stages[base].scope.clone(), Vec::new());
        for trigger in at(from, scope.begin_stage())? {
            let context = || format!("the base's ONBUILD {trigger:.200}");
            for instruction in at(from, dockerfile::parse(trigger.as_bytes()).with_context(context))? {
                let action = at(from, self.action(&mut scope, &instruction).with_context(context))?;
                steps.push(Step { line: from.line, text: format!("ONBUILD {}", instruction.text), action });
            }
        }
        for instruction in body {
            let action = at(instruction, self.action(&mut scope, instruction))?;
            steps.push(Step { line: instruction.line, text: instruction.text.clone(), action });
        }
        let stage =
            self.add(Stage { base: Base::Stage(base), from_line: Some(from.text.clone()), steps, scope });
        self.planned.insert(index, Some(stage));
        Ok(stage)
    }

    fn action(&mut self, scope: &mut Scope, instruction: &Instruction) -> Result<Option<Action>> {
        let action = match instruction.keyword {
            "RUN" => Some(Action::Run(run::plan(scope, instruction, &mut |name| self.find(name))?)),
            "COPY" | "ADD" => {
                let origin = scope.flag(instruction, "from")?.map(|name| self.find(&name)).transpose()?;
                Some(Action::Copy(copy::plan(scope, instruction, origin.unwrap_or_default())?))
            }
            "ARG" => {
                self.plan.declared.extend(scope.declare(instruction, self.given, &self.global.variables)?);
                None
            }
            keyword => {
                scope.apply(instruction)?;
                (keyword == "WORKDIR").then(|| Action::MakeDirectory {
                    path: scope.directory(),
                    user: copy::owner(scope.user()),
                })
            }
        };
        scope.spend(serde_json::to_string(&action)?.len()).map(|()| action)
    }
}
