import subprocess
import sys

# In a new process, because other tests leave specializations behind.
LIST_MISSED_KERNELS = """
import sys
from rnn_adv import Detector, audit
from rnn_adv.auditing.precompile import compile_later_kernels
from tests.support.threat_cases import create_tiny_case

def list_specializations():
    prefixes = ("rnn_adv.attacks", "rnn_adv.threats", "rnn_adv.models.gelenbe.extremes")
    modules = [module for name, module in sys.modules.items() if name.startswith(prefixes)]
    kernels = [item for module in modules for item in vars(module).values() if type(item) is type(reference)]
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}

from rnn_adv.models.gelenbe.extremes import backpropagate_extremes as reference
compile_later_kernels()
assert reference.signatures
before, (scorer, records) = list_specializations(), create_tiny_case(0, rows=10)
audit(Detector(scorer), records, "sparse", 1)
print(sorted(name for name, _ in list_specializations() - before))
"""


def test_the_second_process_compiles_the_specializations_that_an_audit_uses(pytestconfig):
    command = [sys.executable, "-c", LIST_MISSED_KERNELS]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True) == "[]\n"
