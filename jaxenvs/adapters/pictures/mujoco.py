"""Pictures of MuJoCo models, drawn without OpenGL: each shape is its outline filled with its colour."""

import importlib
import itertools
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from tandemrl.jaxenvs import drawing

_SIZE = (320, 240)
_NEAREST = 0.02  # Nothing closer to the camera than this, in metres, is drawn.
_PLANE, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX, _MESH = 0, 2, 3, 4, 5, 6, 7  # MuJoCo's `mjtGeom`
_TURN = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_RING = np.stack([np.cos(_TURN), np.sin(_TURN), 0 * _TURN], 1)
_UP = np.array([0.0, 0.0, 1.0])
_BALL = np.concatenate([np.cos(tilt) * _RING + np.sin(tilt) * _UP for tilt in np.linspace(-np.pi / 2, np.pi / 2, 9)])
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


def draw(model: Any, qpos: np.ndarray, **mocap: np.ndarray) -> np.ndarray:
    """The picture of an `MjModel` at the joint positions `qpos`, and with any `mocap_pos` and `mocap_quat`."""
    mujoco = importlib.import_module("mujoco")
    data = mujoco.MjData(model)
    for name, value in {"qpos": qpos, **mocap}.items():
        getattr(data, name)[:] = value
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
        stage(model, data)
    camera = _Camera(model, data)
    canvas = drawing.Canvas(_SIZE, span=2 * camera.half_height * _SIZE[0] / _SIZE[1])

    shown = [geom for geom in range(model.ngeom) if model.geom_group[geom] < 3 and _colour(model, geom)[3] > 0]
    for geom in shown:
        if model.geom_type[geom] == _PLANE and data.geom_xmat[geom][8] > 0.99:
            _draw_floor(canvas, camera, data.geom_xpos[geom][2])
    for geom in sorted(shown, key=lambda geom: -np.linalg.norm(data.geom_xpos[geom] - camera.position)):
        if (surface := _surface(model, geom)) is not None:
            points = camera.project(surface @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom])
            _draw_hull(canvas, points, _colour(model, geom), width=camera.half_height / 150)
    return canvas.pixels()


class _Camera:
    """The model's first camera, or else a view of all its bodies from the front and above."""

    def __init__(self, model: Any, data: Any) -> None:
        if model.ncam:
            self.position = data.cam_xpos[0]
            self._axes = data.cam_xmat[0].reshape(3, 3)
        else:
            sine, cosine = np.sin(np.pi / 4), np.cos(np.pi / 4)
            self._axes = np.array([[1, 0, 0], [0, sine, -cosine], [0, cosine, sine]])
            self.position = model.stat.center + 1.5 * model.stat.extent * self._axes[:, 2]
        self.half_height = np.tan(np.radians(model.cam_fovy[0] if model.ncam else 45) / 2)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Where on the canvas those of the world's `points` are that lie in front of the camera."""
        seen = (points - self.position) @ self._axes
        seen = seen[seen[:, 2] < -_NEAREST]
        return seen[:, :2] / -seen[:, 2:]


def _surface(model: Any, geom: int) -> np.ndarray | None:
    """Points on a shape's surface, in its own frame, or `None` for a plane or a height field."""
    kind, size = model.geom_type[geom], model.geom_size[geom]
    if kind in (_CAPSULE, _CYLINDER):
        end = size[0] * (_BALL if kind == _CAPSULE else _RING)
        return np.concatenate([end + size[1] * _UP, end - size[1] * _UP])
    if kind == _MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        return vertices[:: 1 + len(vertices) // 1000]
    return {_SPHERE: size[0] * _BALL, _ELLIPSOID: size * _BALL, _BOX: size * _CORNERS}.get(int(kind))


def _colour(model: Any, geom: int) -> np.ndarray:
    material = model.geom_matid[geom]
    return model.mat_rgba[material] if material >= 0 else model.geom_rgba[geom]


def _draw_floor(canvas: drawing.Canvas, camera: _Camera, height: float) -> None:
    """Lines a metre apart, against which motion shows when the camera follows the body."""
    centre = np.array([*camera.position[:2].round(), height])
    steps = np.arange(-10.0, 11.0)
    for along, across in itertools.permutations(np.eye(3)[:2]):
        for offset in steps:
            points = camera.project(centre + offset * across + steps[:, None] * along)
            if len(points) > 1:
                canvas.line(tuple(points[0]), tuple(points[-1]), camera.half_height / 120, drawing.MIST)


def _draw_hull(canvas: drawing.Canvas, points: np.ndarray, rgba: np.ndarray, width: float) -> None:
    try:
        outline = [tuple(point) for point in points[ConvexHull(points).vertices]]
    except (QhullError, ValueError):  # It is behind the camera, or seen edge on.
        return
    red, green, blue = (255 * rgba[:3].clip(0, 1)).astype(int).tolist()
    canvas.polygon(outline, (red, green, blue))
    for start, end in itertools.pairwise([*outline, outline[0]]):
        canvas.line(start, end, width, drawing.INK)
