"""What each user of one queue has used within one sliding window, for the user_* metrics.

Time is cut into slices that are numbered from the Unix epoch, so that all proxies agree on them.
A total takes in the current slice and a whole window before it, and so never forgets too early.
"""

from typing import Final

SLICES: Final = 20  # to a window
MAX_ACCOUNTS: Final = 20_000


class Usage:
    def __init__(self) -> None:
        self.seconds = self.cpu = self.count = 0.0

    def add(self, seconds: float, cpu: float, count: float) -> None:
        self.seconds += seconds
        self.cpu += cpu
        self.count += count


class Slice(Usage):
    """Its own figures are this process's."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.elsewhere: Usage | None = None  # other proxies', and that of earlier processes


class Account(Usage):
    """The sum of its slices."""

    def __init__(self) -> None:
        super().__init__()
        self.slices: list[Slice] = []  # oldest first
        self.unsaved_from = 0  # the number of the first slice that has changed, if any has

    def forget_before(self, number: int) -> None:
        if self.slices and self.slices[0].number < number:
            self.slices = [each for each in self.slices if each.number >= number]
            self.add_up()

    def add_up(self) -> None:
        self.seconds = self.cpu = self.count = 0.0
        for each in self.slices:
            self.add(each.seconds, each.cpu, each.count)
            if each.elsewhere is not None:
                self.add(each.elsewhere.seconds, each.elsewhere.cpu, each.elsewhere.count)

    def slice_at(self, number: int) -> Slice:
        slices = self.slices
        at = len(slices)
        while at and slices[at - 1].number > number:
            at -= 1
        if at and slices[at - 1].number == number:
            return slices[at - 1]
        slices.insert(at, Slice(number))
        return slices[at]


class Ledger:
    def __init__(self, window: float) -> None:
        self.window = window
        self.current = 0  # the number of the slice
        self.accounts: dict[str, Account] = {}

    def advance(self, unix_time: float) -> None:
        self.current = int(unix_time * SLICES / self.window)

    def account(self, name: str) -> Account:
        account = self.accounts.get(name)
        if account is None:
            if len(self.accounts) >= MAX_ACCOUNTS:
                self._make_room()
            account = self.accounts[name] = Account()
        account.forget_before(self.current - SLICES)
        return account

    def charge(self, name: str, seconds: float, cpu: float, count: float) -> None:
        account = self.account(name)
        account.slice_at(self.current).add(seconds, cpu, count)
        account.add(seconds, cpu, count)
        account.unsaved_from = account.unsaved_from or self.current

    def set_elsewhere(
        self, name: str, number: int, seconds: float, cpu: float, count: float
    ) -> None:
        account, usage = self.account(name), Usage()
        usage.add(seconds, cpu, count)
        account.slice_at(number).elsewhere = usage
        account.add_up()

    def take_unsaved(self, everything: bool) -> list[tuple[str, Slice]]:
        unsaved: list[tuple[str, Slice]] = []
        for name, account in self.accounts.items():
            if account.unsaved_from or everything:
                first = 0 if everything else account.unsaved_from
                account.unsaved_from = 0
                for each in account.slices:
                    if each.number >= first and (each.seconds or each.cpu or each.count):
                        unsaved.append((name, each))
        return unsaved

    def _make_room(self) -> None:
        """Clients choose their tags. Keep those who have used most, by each of the measures."""
        accounts = list(self.accounts.items())
        for _, account in accounts:
            account.forget_before(self.current - SLICES)
        kept = sorted(accounts, key=lambda each: -each[1].seconds)[: MAX_ACCOUNTS // 2]
        kept += sorted(accounts, key=lambda each: -each[1].cpu)[: MAX_ACCOUNTS // 8]
        kept += sorted(accounts, key=lambda each: -each[1].count)[: MAX_ACCOUNTS // 4]
        self.accounts = {name: account for name, account in kept if account.slices}
