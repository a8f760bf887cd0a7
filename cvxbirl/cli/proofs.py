"""`cvxbirl certify` and `verify`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import cvxbirl as cb
from cvxbirl.cli.options import Estimate, Json, PolicyFile, RewardFile, Unseen, given, input_files
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.cli.proof_input import Avoid, Constants, Endless, Minimise, Property, Reach, Subject
from cvxbirl.cli.status import REFUTED, UNDECIDED
from cvxbirl.errors import InputError

_SUBJECT = "A problem folder, an .xlsx workbook, or a PRISM, JANI or DRN file"
_STATUSES = {"suboptimal": REFUTED, "refuted": REFUTED, "undecided": UNDECIDED}


def certify(
    problem: Annotated[Path, Argument(help=f"{_SUBJECT}.", show_default=False)],
    property_: Property = None,
    constants: Constants = None,
    reward: RewardFile = None,
    policy: PolicyFile = None,
    best: Annotated[
        bool, Option("--best", help="Find an optimal policy, even if the folder has a policy.")
    ] = False,
    reach: Reach = None,
    avoid: Avoid = None,
    minimise: Minimise = False,
    out: Annotated[Path | None, Option(help="A file for the certificate.")] = None,
    policy_out: Annotated[Path | None, Option(help="A CSV file for the policy.")] = None,
    tolerance: Annotated[
        float | None, Option(help="The regret that counts as near-optimal.")
    ] = None,
    relative_tolerance: Annotated[
        float | None, Option(help="The same, as a share of the best value.")
    ] = None,
    at_least: Annotated[
        str | None, Option(metavar="NUMBER", help="Prove that the value is at least this.")
    ] = None,
    at_most: Annotated[
        str | None, Option(metavar="NUMBER", help="Prove that the value is at most this.")
    ] = None,
    within: Annotated[
        Path | None, Option(help="For every model in this table of low and high probabilities.")
    ] = None,
    within_probability: Annotated[
        float | None, Option(help="For every model with each probability off by up to this.")
    ] = None,
    within_level: Annotated[
        float | None,
        Option(help="For an estimated model's real process, at this confidence, such as 0.95."),
    ] = None,
    within_reward: Annotated[
        float | None, Option(help="For every model with each reward off by up to this.")
    ] = None,
    from_initial: Annotated[
        bool, Option("--from-initial", help="Only from the initial distribution.")
    ] = False,
    budget: Annotated[
        int | None, Option(help="The most distinct values in an exact solve; 1100 by default.")
    ] = None,
    endless: Endless = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    json: Json = False,
) -> None:
    """Prove what a policy is worth, and whether it is optimal. With no policy, find the best."""
    from cvxbirl.files.atomic import check_target
    from cvxbirl.proofs.gate import Gate

    with reporting_errors(json):
        _check_options(best and policy is not None, out, policy_out)
        for target in filter(None, (out, policy_out)):
            check_target(target, input_files(problem, reward, policy, within))
        least = _number(at_least, "--at-least")
        most = _number(at_most, "--at-most")
        if least is not None and most is not None and least > most:
            raise InputError("--at-least is above --at-most, so no value could pass.")
        subject = Subject(
            problem,
            property_,
            constants,
            reward,
            policy,
            reach,
            avoid,
            minimise,
            endless,
            estimate,
            unseen,
        )
        read, sign = subject.read(needs_reward=True)
        judged = None if best else read.policy
        certificate = cb.certify(
            read.mdp,
            read.reward,
            judged,
            within=_intervals(read.mdp, within, within_probability, within_level, within_reward),
            from_initial=from_initial,
            **given(tolerance=tolerance, relative_tolerance=relative_tolerance, budget=budget),
        )
        outcome = None
        if least is not None or most is not None:
            outcome = Gate(least, most, sign, of_best=judged is None).outcome(certificate)
        record = certificate.summary(sign)
        _write(certificate, read.mdp, out, policy_out)
    if json:
        say_json(record | {"gate": outcome, "notes": read.notes})
    else:
        say("\n".join([certificate.describe(sign), *read.notes]))
        if outcome:
            say(_gate_in_words(outcome, at_least, at_most, judged is None, certificate))
        for written in filter(None, (out, policy_out)):
            say(f"Wrote {written}.")
    has_tolerance = tolerance is not None or relative_tolerance is not None
    raise Exit(_status(certificate.verdict, outcome, has_tolerance))


def verify(
    file: Annotated[Path, Argument(help="A certificate.", show_default=False)],
    problem: Annotated[Path | None, Option(help=f"{_SUBJECT} that it must be about.")] = None,
    property_: Property = None,
    constants: Constants = None,
    reward: RewardFile = None,
    policy: PolicyFile = None,
    best: Annotated[
        bool, Option("--best", help="It is about a policy that was found, not the folder's.")
    ] = False,
    reach: Reach = None,
    avoid: Avoid = None,
    minimise: Minimise = False,
    endless: Endless = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    json: Json = False,
) -> None:
    """Check a certificate, and print what it proves."""
    with reporting_errors(json):
        _check_options(best and policy is not None)
        details = property_, constants, reward, policy, reach, avoid, minimise, endless
        about = None
        sign = 1
        if problem:
            about, sign = Subject(problem, *details, estimate, unseen).read(needs_reward=False)
            about = about.replace(policy=None) if best else about
        elif any(details):
            raise InputError(
                "--property, --reward, --policy, --reach and --endless need --problem, the folder "
                "or the file with their model."
            )
        claim = cb.verify(file, about)
    if json:
        return say_json(claim.summary(sign) | {"valid": True})
    say(f"The proof is valid.\n{claim.describe(sign)}")


def _check_options(
    two_policies: bool, out: Path | None = None, policy_out: Path | None = None
) -> None:
    if two_policies:
        raise InputError("--best is for a policy that is found. Leave out --best or --policy.")
    if out and policy_out and out.resolve() == policy_out.resolve():
        raise InputError("--out and --policy-out name the same file. Give each its own.")


def _number(text: str | None, option: str) -> Fraction | None:
    """A decimal or a fraction, exactly as typed."""
    from cvxbirl.checker import NUMBER

    if text is None:
        return None
    try:
        # The checker's pattern rules out an exponent whose power would fill the memory.
        if "e" not in text.lower() or NUMBER.fullmatch(text.lower()):
            return Fraction(text)
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f'{option} must be a number, such as 0.001 or 14/17, not "{text}".')


def _intervals(
    mdp: "cb.MDP",
    table: Path | None,
    probability: float | None,
    level: float | None,
    reward: float | None,
) -> "cb.Intervals | None":
    """Those that the options --within... ask for, if any."""
    from cvxbirl.files.model_tables import read_intervals

    chosen = given(table=table, probability=probability, level=level)
    if len(chosen) > 1:
        raise InputError("Give only one of --within, --within-probability and --within-level.")
    if table is not None:
        return cb.Intervals(*read_intervals(table, mdp), reward or 0)
    if level is not None:
        counted = cb.Intervals.of_estimate(mdp, level)
        if isinstance(counted, str):
            raise InputError(f"--within-level needs the counts of an estimated model. {counted}")
        return cb.Intervals(counted.low, counted.high, reward or 0, unlisted=counted.unlisted)
    if probability is None and reward is None:
        return None
    return cb.Intervals.around(mdp, probability or 0, reward or 0)


def _write(
    certificate: "cb.Certificate", mdp: "cb.MDP", out: Path | None, policy_out: Path | None
) -> None:
    from cvxbirl.files.atomic import write_files
    from cvxbirl.files.writing import TableWriters
    from cvxbirl.model.policies import checked_policy

    if out:
        certificate.save(out)
    if policy_out:
        table = checked_policy(mdp, certificate.policy)
        write_files({policy_out: TableWriters(mdp.states, mdp.actions).policy(table)})


def _gate_in_words(
    outcome: str,
    at_least: str | None,
    at_most: str | None,
    of_best: bool,
    certificate: "cb.Certificate",
) -> str:
    sides = given(least=at_least, most=at_most)
    claim = " and ".join(f"at {side} {number}" for side, number in sides.items())
    whose = "the best value" if of_best else "the policy's value"
    where = " in the real process" if certificate.is_of_estimate else ""
    return f"The claim that {whose}{where} is {claim} is {outcome}."


def _status(verdict: str, outcome: str | None, has_tolerance: bool) -> int:
    """A refutation comes first. Beside a gate, an undecided regret counts only if it was asked."""
    statuses = {_STATUSES.get(outcome or "", 0)}
    if outcome is None or has_tolerance or verdict != "undecided":
        statuses.add(_STATUSES.get(verdict, 0))
    return REFUTED if REFUTED in statuses else max(statuses)
